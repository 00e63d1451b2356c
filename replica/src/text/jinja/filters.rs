//! Jinja's filters and tests that minijinja lacks, or that answer differently there.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::json::tojson;
use super::repr::python_str;
use super::{as_integer, as_text, bind, invalid, methods};

pub fn add_to(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.add_filter("tojson", tojson);
    environment.add_filter("truncate", truncate);
    environment.add_filter("join", join);
    environment.add_filter("string", |value: &Value| python_str(value).into_owned());
    environment.add_filter("trim", |state: &mut State, value: &Value, characters: Rest<Value>| {
        methods::call(state, &python_str(value).into(), "strip", &characters)
    });
    environment.add_filter("center", |state: &mut State, value: &Value, width: Option<i64>| {
        methods::call(state, &python_str(value).into(), "center", &[width.unwrap_or(80).into()])
    });
    environment.add_filter("wordcount", |text: &str| {
        let words = text.split(|character: char| !character.is_alphanumeric() && character != '_');
        words.filter(|word| !word.is_empty()).count()
    });

    // In Python, strings, dictionaries and Jinja's `Undefined` all have a length and items.
    let has_items = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("sequence", has_items);
    environment.add_test("iterable", has_items);
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
}

fn truncate(text: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [length, killwords, end, leeway] =
        bind(&arguments.into_values(), ["length", "killwords", "end", "leeway"])?;
    let (length, end) = (as_integer(&length)?.unwrap_or(255), as_text(&end)?.unwrap_or("..."));
    let kept = usize::try_from(length.saturating_sub(end.chars().count() as i64));
    let kept = kept.map_err(|_| invalid("`length` is shorter than `end`"))?;
    if text.chars().count() as i64 <= length.saturating_add(as_integer(&leeway)?.unwrap_or(5)) {
        return Ok(text.to_owned());
    }
    let mut start: String = text.chars().take(kept).collect();
    if !killwords.is_some_and(|on| on.is_true()) {
        start.truncate(start.rfind(' ').unwrap_or(start.len()));
    }
    Ok(start + end)
}

fn join(state: &State, items: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
    let path = attribute.map(|attribute| attribute.to_string());
    let parts = items.try_iter()?.map(|mut item| {
        state.consume_fuel(1)?;
        for step in path.iter().flat_map(|path| path.split('.')) {
            item = item.get_item(&step.parse::<i64>().map_or(step.into(), Value::from))?;
        }
        Ok(python_str(&item).into_owned())
    });
    let parts = parts.collect::<Result<Vec<_>, Error>>()?;
    Ok(parts.join(&python_str(&separator.unwrap_or_default())))
}
