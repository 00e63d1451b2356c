//! Jinja as `transformers` sets it up: minijinja, with Python's behaviour where the two differ.

mod filters;
mod json;
mod methods;
mod repr;

use std::sync::{Arc, LazyLock};

use jiff::ZonedDateTime;
use minijinja::formatting::{FormatStyle, format};
use minijinja::machinery::{self, CompiledTemplate, Instruction, TemplateConfig};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, context};

pub use json::python_json;
use repr::python_str;

/// Stops templates whose work grows with the square of the number of messages.
const MAX_INSTRUCTIONS: u64 = 50_000_000;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value))?));
    environment.set_unknown_method_callback(methods::call);
    filters::add_to(&mut environment);
    environment.add_function("%", percent);
    environment.add_function("~", |left: &Value, right: &Value| {
        [python_str(left), python_str(right)].concat()
    });
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment
});

pub struct Jinja(CompiledTemplate<'static>);

impl Jinja {
    /// Leaks the source, which is bounded because a process loads one model.
    pub fn compile(source: &str) -> Result<Self, Error> {
        let config = TemplateConfig {
            syntax_config: ENVIRONMENT.syntax().clone(),
            default_auto_escape: Arc::new(|_| AutoEscape::None),
        };
        let mut compiled = CompiledTemplate::new("template", plain_jinja(source).leak(), &config)?;
        // minijinja's operators cannot be overridden, so they become calls.
        for index in 0.. {
            let Some(instruction) = compiled.instructions.get_mut(index) else { break };
            let operator = match instruction {
                Instruction::Rem => "%",
                Instruction::StringConcat => "~",
                _ => continue,
            };
            *instruction = Instruction::CallFunction(operator, Some(2));
        }
        Ok(Self(compiled))
    }

    pub fn reads(&self, variable: &str) -> bool {
        let template = ENVIRONMENT.template_from_str(self.0.instructions.source());
        template.is_ok_and(|template| template.undeclared_variables(false).contains(variable))
    }

    pub fn render(&self, context: Value) -> Result<String, Error> {
        let mut text = String::new();
        let CompiledTemplate { instructions, blocks, .. } = &self.0;
        let mut output = machinery::make_string_output(&mut text);
        let environment = &*ENVIRONMENT;
        machinery::eval(environment, instructions, context, blocks, &mut output, AutoEscape::None)?;
        drop(output);
        Ok(text)
    }
}

/// The function `strftime_now`, for a clock that stands at `time`. Without one it reads the system's.
pub fn strftime_now(time: Option<ZonedDateTime>) -> Value {
    Value::from_function(move |format: String| {
        let time = time.clone().unwrap_or_else(ZonedDateTime::now);
        jiff::fmt::strtime::format(format, &time).map_err(invalid)
    })
}

/// Removes what minijinja would read differently: CRLF, which Jinja reads as `\n`, and the
/// `generation` tag of `transformers`, which only marks text for training.
fn plain_jinja(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source
                .replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
        }
    }
    source
}

/// Python's `%`: formats a string as `printf` does, and takes the remainder of anything else.
fn percent(left: Value, right: Value) -> Result<Value, Error> {
    if let (Some(dividend), Some(divisor @ 1..)) = (left.as_i64(), right.as_i64())
        && left.is_integer()
        && right.is_integer()
    {
        return Ok(dividend.rem_euclid(divisor).into());
    }
    let Some(text) = left.as_str() else {
        return ENVIRONMENT.compile_expression("left % right")?.eval(context! { left, right });
    };
    let arguments: Vec<_> = match right.kind() {
        ValueKind::Seq if right.is_tuple() => right.try_iter()?.collect(),
        _ => vec![right],
    };
    format(FormatStyle::Printf, text, &arguments).map(Value::from)
}

/// Gives each parameter its argument, by position or by keyword. `None` counts as absent.
fn bind<const N: usize>(
    arguments: &[Value],
    parameters: [&str; N],
) -> Result<[Option<Value>; N], Error> {
    let mut bound = [const { None }; N];
    let mut set = |index: Option<usize>, value: Value| {
        let slot = index.and_then(|index| bound.get_mut(index));
        *slot.ok_or(ErrorKind::TooManyArguments)? = Some(value).filter(|value| !value.is_none());
        Ok::<_, Error>(())
    };
    for (position, argument) in arguments.iter().enumerate() {
        if !argument.is_kwargs() {
            set(Some(position), argument.clone())?;
            continue;
        }
        for keyword in argument.try_iter()? {
            let position = parameters.iter().position(|&name| keyword.as_str() == Some(name));
            set(position, argument.get_item(&keyword)?)?;
        }
    }
    Ok(bound)
}

fn as_text(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    let text = argument.as_ref().map(Value::as_str);
    text.map(|text| text.ok_or_else(|| invalid("an argument must be a string"))).transpose()
}

fn as_integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    argument.clone().map(i64::try_from).transpose()
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

#[cfg(test)]
mod tests;
