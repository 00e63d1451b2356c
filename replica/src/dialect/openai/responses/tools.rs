//! Decodes `tools`. Models know only functions, so a custom tool becomes a function of one string,
//! and a namespace becomes a prefix of its tools' names.

use std::collections::HashMap;

use plimsoll_protocol::ApiError;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::custom_input::INPUT_KEY;
use super::{WORDING, lark};
use crate::dialect::fields::BodyFields;
use crate::inference::{MAX_TOOLS, ToolFunction, abbreviate, unsupported};
use crate::store::{ToolKind, ToolName};

const FIELD: &str = WORDING.tools;
/// A namespace's name is repeated in that of each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

/// The tools, by the names that the model calls them.
pub type ToolNames = HashMap<String, (ToolKind, ToolName)>;

#[derive(Default)]
pub struct ToolSet {
    pub functions: Vec<ToolFunction>,
    /// The same, as chat templates read them.
    pub described: Vec<Value>,
    pub names: ToolNames,
    /// For each entry of `tools`, whether the model is told of it.
    pub offered: Vec<bool>,
}

/// The members of every type of tool that is understood.
#[derive(Deserialize)]
struct ToolSpec {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
    format: Option<InputFormat>,
    tools: Option<Vec<ToolSpec>>,
    external_web_access: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum InputFormat {
    Text,
    Grammar { syntax: GrammarSyntax, definition: String },
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum GrammarSyntax {
    Lark,
    Regex,
}

pub fn qualified_name(tool: &ToolName) -> String {
    match &tool.namespace {
        Some(namespace) => format!("{namespace}__{}", tool.name),
        None => tool.name.clone(),
    }
}

impl ToolSet {
    pub fn decode(fields: &BodyFields) -> Result<Self, ApiError> {
        let mut set = Self::default();
        for (index, tool) in fields.list::<ToolSpec>(FIELD, MAX_TOOLS)?.into_iter().enumerate() {
            let (path, before) = (format!("{FIELD}[{index}]"), set.functions.len());
            match tool.kind.as_str() {
                "namespace" => set.add_namespace(tool, &path)?,
                // Codex sends both. The first may search only the server's own index, and there is
                // none. The second finds deferred tools, and the model is shown those from the start.
                "web_search" if tool.external_web_access == Some(false) => {}
                "tool_search" => {}
                _ => set.add(tool, None, &path)?,
            }
            set.offered.push(set.functions.len() > before);
        }
        Ok(set)
    }

    fn add_namespace(&mut self, namespace: ToolSpec, path: &str) -> Result<(), ApiError> {
        let name =
            namespace.name.filter(|name| name.len() <= MAX_NAMESPACE_BYTES).ok_or_else(|| {
                invalid(format!("`{path}` needs a `name` of at most {MAX_NAMESPACE_BYTES} bytes."))
            })?;
        let tools = namespace.tools.ok_or_else(|| invalid(format!("`{path}` needs `tools`.")))?;
        // The model reads the namespace's description once, before that of its first tool.
        let mut introduction = namespace.description;
        for (index, mut tool) in tools.into_iter().enumerate() {
            tool.description = paragraphs(introduction.take(), tool.description);
            self.add(tool, Some(name.clone()), &format!("{path}.tools[{index}]"))?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        mut tool: ToolSpec,
        namespace: Option<String>,
        path: &str,
    ) -> Result<(), ApiError> {
        let (kind, enforced) = match tool.kind.as_str() {
            "function" => (ToolKind::Function, tool.parameters.clone()),
            "custom" => (ToolKind::Custom, Some(tool.make_function(path)?)),
            other => return Err(unsupported(FIELD, &format!("`{other}` tools, as in `{path}`"))),
        };
        if self.functions.len() == MAX_TOOLS {
            return Err(invalid(format!("`{FIELD}` holds over {MAX_TOOLS} tools in all.")));
        }
        let name = tool.name.ok_or_else(|| invalid(format!("`{path}.name` is required.")))?;
        let tool_name = ToolName { namespace, name };
        let name = qualified_name(&tool_name);
        if self.names.insert(name.clone(), (kind, tool_name)).is_some() {
            return Err(invalid(format!("`{path}` is the second tool named `{name}`.")));
        }
        let mut function = Map::from_iter([("name".to_owned(), json!(name))]);
        function.extend(tool.description.map(|text| ("description".to_owned(), text.into())));
        function.extend(tool.parameters.map(|schema| ("parameters".to_owned(), schema.into())));
        self.described.push(json!({"type": "function", "function": function}));
        let strict = tool.strict == Some(true);
        self.functions.push(ToolFunction { name, parameters: enforced, strict });
        Ok(())
    }
}

impl ToolSpec {
    /// Gives a custom tool a function's members. Returns the schema to enforce, which adds the
    /// grammar as a pattern. The model reads the grammar as it was written, in the description.
    fn make_function(&mut self, path: &str) -> Result<Map<String, Value>, ApiError> {
        let mut input = json!({"type": "string"});
        self.parameters = Some(schema_of_input(&input));
        self.strict = Some(true);
        if let Some(InputFormat::Grammar { syntax, definition }) = self.format.take() {
            let (noun, pattern) = match syntax {
                GrammarSyntax::Regex => ("regular expression", lark::whole_regex(&definition)),
                GrammarSyntax::Lark => ("Lark grammar", lark::to_regex(&definition)),
            };
            let pattern = pattern
                .map_err(|why| invalid(format!("`{path}.format` cannot be enforced: {why}.")))?;
            input["pattern"] = format!("^{pattern}$").into();
            let rule = format!("`{INPUT_KEY}` must match this {noun}:\n{definition}");
            self.description = paragraphs(self.description.take(), Some(rule));
        }
        Ok(schema_of_input(&input))
    }
}

fn schema_of_input(input: &Value) -> Map<String, Value> {
    let members = [
        ("type", json!("object")),
        ("properties", json!({INPUT_KEY: input})),
        ("required", json!([INPUT_KEY])),
        ("additionalProperties", json!(false)),
    ];
    members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

fn paragraphs(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).reduce(|first, second| format!("{first}\n\n{second}"))
}

fn invalid(message: String) -> ApiError {
    ApiError::invalid(FIELD, abbreviate(message))
}
