//! Turns a `oneOf` of objects into an `anyOf` whose branches exclude each other. llguidance refuses
//! a `oneOf` unless it can see that they do, and it does not look through `$ref`.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    COMBINATORS, Schema, SchemaBudget, append, constants, for_each_subschema, list, pointer,
    resolve,
};

/// How deep in `$ref` and `allOf` a branch is read.
const MAX_REFERENCE_DEPTH: usize = 4;
/// What reading one schema costs in budget, beside one unit for each name in it.
const READING_COST: usize = 16;

/// What a branch demands of an object, at the least.
#[derive(Default)]
pub struct ObjectSummary<'a> {
    is_object: bool,
    /// The object may have no properties but those listed.
    is_closed: bool,
    pub properties: BTreeMap<&'a str, &'a Value>,
    required: BTreeSet<&'a str>,
}

impl<'a> ObjectSummary<'a> {
    pub fn of(root: &'a Value, schema: &'a Schema, budget: &mut SchemaBudget) -> Result<Self> {
        let mut summary = Self::default();
        summary.read(root, schema, MAX_REFERENCE_DEPTH, budget)?;
        Ok(summary)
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

/// What makes the branches of a `oneOf` exclude each other.
enum Discriminator {
    /// Each branch requires this property, and allows it values that no other does.
    Tag(String),
    /// Each branch leaves out these properties, one of which each other branch requires.
    Forbid(Vec<BTreeSet<String>>),
}

fn discriminator(
    root: &Value,
    schema: &Schema,
    budget: &mut SchemaBudget,
) -> Result<Option<Discriminator>> {
    let branches = list(schema, "oneOf");
    if branches.is_empty() || schema.contains_key("anyOf") {
        return Ok(None);
    }
    let parent = ObjectSummary::of(root, schema, budget)?;
    let mut summaries = Vec::new();
    for branch in branches {
        let Value::Object(branch) = branch else { return Ok(None) };
        summaries.push(ObjectSummary::of(root, branch, budget)?);
    }
    if !parent.is_object && !summaries.iter().all(|summary| summary.is_object) {
        return Ok(None);
    }
    for name in summaries[0].properties.keys() {
        if is_tag(root, &summaries, name, budget)? {
            return Ok(Some(Discriminator::Tag((*name).to_owned())));
        }
    }
    let mut forbidden = vec![BTreeSet::new(); summaries.len()];
    for (index, own) in summaries.iter().enumerate() {
        let is_used = |name: &str| own.properties.contains_key(name) || own.required.contains(name);
        for other in summaries[..index].iter().chain(&summaries[index + 1..]) {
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
    Ok(Some(Discriminator::Forbid(forbidden.into_iter().map(owned).collect())))
}

fn is_tag(
    root: &Value,
    summaries: &[ObjectSummary],
    name: &str,
    budget: &mut SchemaBudget,
) -> Result<bool> {
    let mut seen = HashSet::new();
    for summary in summaries {
        let property = summary.properties.get(name);
        let values = property.and_then(|tag| constants(tag).or(constants(resolve(root, tag))));
        let Some(values) = values else { return Ok(false) };
        for value in values {
            // Numbers are compared as floats, since 1 and 1.0 are one value.
            let key = value.as_f64().map_or_else(|| value.to_string(), |n| (n + 0.0).to_string());
            budget.spend(key.len())?;
            if value.is_array() || value.is_object() || !seen.insert(key) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Rewrites each `oneOf` that has a [`Discriminator`]. With `only_tags`, no property is forbidden,
/// since that could hide an overlap between the branches of an outer `oneOf`.
pub fn make_disjoint(
    root: &Value,
    schema: &mut Value,
    only_tags: bool,
    budget: &mut SchemaBudget,
) -> Result<()> {
    // llguidance cannot add to a `$ref` that leads back to itself, so its target takes the tag.
    let mut targets = BTreeSet::new();
    for_each_subschema(schema, &mut |schema| {
        let Some(discriminator) = discriminator(root, schema, budget)? else { return Ok(()) };
        if only_tags && matches!(discriminator, Discriminator::Forbid(_)) {
            return Ok(());
        }
        let mut branches = list(schema, "oneOf").to_vec();
        for (index, branch) in branches.iter_mut().enumerate() {
            let target = pointer(branch).map(str::to_owned).filter(|to| {
                let tags =
                    |tag| root.pointer(to).is_some_and(|to| to["properties"][tag].is_object());
                matches!(&discriminator, Discriminator::Tag(tag) if tags(tag))
            });
            let Value::Object(branch) = branch else { continue };
            match (&discriminator, target) {
                (Discriminator::Tag(tag), Some(target)) => {
                    targets.insert((target, tag.clone()));
                }
                (Discriminator::Tag(tag), None) => require(branch, tag),
                (Discriminator::Forbid(names), _) if names[index].is_empty() => {}
                (Discriminator::Forbid(names), _) => {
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
    if discriminator(root, schema, budget)?.is_some() {
        return Ok(false);
    }
    let mut objects = Vec::new();
    for branch in list(schema, "oneOf").iter().map(|branch| resolve(root, branch)) {
        if COMBINATORS.iter().any(|key| branch.get(key).is_some()) {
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
