//! Turns a `oneOf` of objects into an `anyOf` whose branches exclude each other. llguidance refuses
//! a `oneOf` unless it can see that they do, and it does not look through `$ref`.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use serde_json::{Value, json};

use super::{COMPOSING, Schema, SchemaBudget, append, constants, list, pointer, resolve, visit};

/// How deep in `$ref` and `allOf` a branch is read.
const MAX_DEPTH: usize = 4;
/// What reading one schema takes of the budget, beside its names.
const READING_COST: usize = 16;

/// What a branch demands of an object, at the least.
#[derive(Default)]
pub struct Outline<'a> {
    is_object: bool,
    /// It has no properties but those listed.
    is_closed: bool,
    pub properties: BTreeMap<&'a str, &'a Value>,
    required: BTreeSet<&'a str>,
}

impl<'a> Outline<'a> {
    pub fn of(root: &'a Value, schema: &'a Schema, budget: &mut SchemaBudget) -> Result<Self> {
        let mut outline = Self::default();
        outline.read(root, schema, MAX_DEPTH, budget)?;
        Ok(outline)
    }

    fn read(
        &mut self,
        root: &'a Value,
        schema: &'a Schema,
        depth: usize,
        budget: &mut SchemaBudget,
    ) -> Result<()> {
        self.is_object |= schema.get("type").is_some_and(|kind| kind == "object");
        self.is_closed |= schema.get("additionalProperties").is_some_and(|others| others == false)
            && !schema.contains_key("patternProperties");
        let listed = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        self.properties.extend(listed.map(|(name, property)| (name.as_str(), property)));
        self.required.extend(list(schema, "required").iter().filter_map(Value::as_str));
        budget.spend(READING_COST + self.properties.len() + self.required.len())?;
        let target =
            schema.get("$ref").and_then(|to| root.pointer(to.as_str()?.strip_prefix('#')?));
        let parts = target.into_iter().chain(list(schema, "allOf")).filter_map(Value::as_object);
        parts.filter(|_| depth > 0).try_for_each(|part| self.read(root, part, depth - 1, budget))
    }
}

enum Separation {
    /// Each branch requires this property, and allows it values that no other does.
    Tag(String),
    /// Each branch leaves out these properties, one of which each other branch requires.
    Forbid(Vec<BTreeSet<String>>),
}

fn separation(
    root: &Value,
    schema: &Schema,
    budget: &mut SchemaBudget,
) -> Result<Option<Separation>> {
    let branches = list(schema, "oneOf");
    if branches.is_empty() || schema.contains_key("anyOf") {
        return Ok(None);
    }
    let parent = Outline::of(root, schema, budget)?;
    let mut outlines = Vec::new();
    for branch in branches {
        let Value::Object(branch) = branch else { return Ok(None) };
        outlines.push(Outline::of(root, branch, budget)?);
    }
    if !parent.is_object && !outlines.iter().all(|outline| outline.is_object) {
        return Ok(None);
    }
    for name in outlines[0].properties.keys() {
        if is_tag(root, &outlines, name, budget)? {
            return Ok(Some(Separation::Tag((*name).to_owned())));
        }
    }
    let mut forbidden = vec![BTreeSet::new(); outlines.len()];
    for (index, own) in outlines.iter().enumerate() {
        let is_used = |name: &str| own.properties.contains_key(name) || own.required.contains(name);
        for other in outlines[..index].iter().chain(&outlines[index + 1..]) {
            let mut names = other.required.iter();
            let name = names.find(|name| !is_used(name) && !parent.required.contains(*name));
            let Some(&name) = name else { return Ok(None) };
            budget.spend(other.required.len())?;
            if !own.is_closed {
                forbidden[index].insert(name);
            }
        }
    }
    budget.spend(forbidden.iter().flatten().map(|name| name.len()).sum())?;
    let owned = |names: BTreeSet<&str>| names.into_iter().map(str::to_owned).collect();
    Ok(Some(Separation::Forbid(forbidden.into_iter().map(owned).collect())))
}

fn is_tag(
    root: &Value,
    outlines: &[Outline],
    name: &str,
    budget: &mut SchemaBudget,
) -> Result<bool> {
    let mut seen = HashSet::new();
    for outline in outlines {
        let property = outline.properties.get(name);
        let values = property.and_then(|tag| constants(tag).or(constants(resolve(root, tag))));
        let Some(values) = values else { return Ok(false) };
        for value in values {
            // 1 and 1.0 are one value.
            let key = value.as_f64().map_or_else(|| value.to_string(), |n| (n + 0.0).to_string());
            budget.spend(key.len())?;
            if value.is_array() || value.is_object() || !seen.insert(key) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// With `only_tags`, nothing is forbidden: inside another `oneOf`, that could hide an overlap.
pub fn separate(
    root: &Value,
    schema: &mut Value,
    only_tags: bool,
    budget: &mut SchemaBudget,
) -> Result<()> {
    // llguidance cannot add to a `$ref` that leads back to itself, so its target takes the tag.
    let mut targets = BTreeSet::new();
    visit(schema, &mut |schema| {
        let Some(separation) = separation(root, schema, budget)? else { return Ok(()) };
        if only_tags && matches!(separation, Separation::Forbid(_)) {
            return Ok(());
        }
        let mut branches = list(schema, "oneOf").to_vec();
        for (index, branch) in branches.iter_mut().enumerate() {
            let target = pointer(branch).map(str::to_owned).filter(|to| {
                let tags =
                    |tag| root.pointer(to).is_some_and(|to| to["properties"][tag].is_object());
                matches!(&separation, Separation::Tag(tag) if tags(tag))
            });
            let Value::Object(branch) = branch else { continue };
            match (&separation, target) {
                (Separation::Tag(tag), Some(target)) => drop(targets.insert((target, tag.clone()))),
                (Separation::Tag(tag), None) => require(branch, tag),
                (Separation::Forbid(names), _) if names[index].is_empty() => {}
                (Separation::Forbid(names), _) => {
                    let names = names[index].iter().map(|name| (name.clone(), false.into()));
                    append(branch, "allOf", json!({"properties": Schema::from_iter(names)}));
                }
            }
        }
        schema.insert("anyOf".to_owned(), branches.into());
        schema.shift_remove("oneOf");
        Ok(())
    })?;
    for (target, tag) in targets {
        let found = schema.pointer_mut(&target).and_then(Value::as_object_mut);
        require(found.ok_or_else(|| anyhow::anyhow!("#{target} is inside a `oneOf`"))?, &tag);
    }
    Ok(())
}

fn require(schema: &mut Schema, name: &str) {
    if !list(schema, "required").iter().any(|required| required == name) {
        append(schema, "required", name.into());
    }
}

/// Whether an object with only one branch's properties could fit another branch as well. Closing
/// the branches would hide that from llguidance, and `oneOf` forbids it.
pub fn may_overlap(root: &Value, schema: &Schema, budget: &mut SchemaBudget) -> Result<bool> {
    if separation(root, schema, budget)?.is_some() {
        return Ok(false);
    }
    let mut objects = Vec::new();
    for branch in list(schema, "oneOf").iter().map(|branch| resolve(root, branch)) {
        if COMPOSING.iter().any(|key| branch.get(key).is_some()) {
            return Ok(true);
        }
        let required = branch["required"].as_array().map_or(&[][..], Vec::as_slice);
        objects.extend(branch["properties"].as_object().map(|listed| (listed, required)));
    }
    Ok(objects.iter().enumerate().any(|(index, (listed, _))| {
        let is_listed = |name: &Value| name.as_str().is_some_and(|name| listed.contains_key(name));
        let mut others = objects[..index].iter().chain(&objects[index + 1..]);
        others.any(|(_, required)| required.iter().all(is_listed))
    }))
}
