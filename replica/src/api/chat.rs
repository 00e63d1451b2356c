//! Reads a request to `/v1/chat/completions`.

use plimsoll_protocol::ApiError;

use super::chat_output::ChatOutput;
use super::fields::Fields;
use super::generate::{Ask, Job};
use super::logprobs::MAX_TOP_LOGPROBS;
use super::prompts::Input;
use super::structured::Constraint;
use super::tools::ToolUse;
use super::{Caller, Model, Plan, messages};
use crate::text::{THINK_CLOSE, THINK_OPEN};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("audio", ""),
    ("function_call", "none"),
    ("functions", ""),
    ("prediction", ""),
    ("web_search_options", ""),
];

pub fn plan(model: &Model, fields: &Fields, caller: Caller) -> Result<Plan, ApiError> {
    model.generator()?;
    fields.refuse(UNSUPPORTED)?;
    let template = model.template()?;
    let mut tools = ToolUse::read(fields, template)?;
    let conversation = messages::conversation(template, fields)?;
    let last = conversation.messages.last().filter(|last| last["role"] == "assistant");
    let own_text = last.and_then(|last| last["content"].as_str()).unwrap_or_default().to_owned();
    let continued = conversation.continue_final_message.then_some(own_text.as_str());
    let prompt = template.render(conversation)?;

    let mut constraint = Constraint::read(fields, tools.as_mut().and_then(|t| t.grammar.take()))?;
    // A grammar can leave the reasoning free only if a token ends it.
    let reasons = template.reasons && (constraint.is_none() || model.think_tokens().is_some());
    let reasoning = reasoning_state(&prompt, continued).filter(|_| reasons);
    if let Some(constraint) = &mut constraint {
        constraint.reasoning = reasoning;
    }
    let ask = Ask {
        field: "messages",
        inputs: vec![Input::Text(prompt)],
        max_tokens: max_tokens(fields)?,
        default_max_tokens: model.defaults.max_new_tokens.unwrap_or(usize::MAX),
        logprobs: top_logprobs(fields)?,
        prompt_logprobs: false,
        constraint,
    };
    let job = Job::new(model, fields, caller, ask)?;
    let echo = if fields.flag("echo", false)? { own_text } else { String::new() };
    let output = ChatOutput::new(model, fields, &job, tools, reasoning, echo)?;
    Ok(Plan::Chat(job, output))
}

pub fn max_tokens(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let newer = "max_completion_tokens";
    fields.within(if fields.raw(newer).is_some() { newer } else { "max_tokens" }, 1..)
}

/// `None` if the prompt is past the point of reasoning, or else whether it has opened it.
fn reasoning_state(prompt: &str, continued: Option<&str>) -> Option<bool> {
    let end = prompt.trim_end();
    match continued.filter(|text| !text.is_empty()) {
        Some(text) => (text.contains(THINK_OPEN) && !text.contains(THINK_CLOSE)).then_some(true),
        None => (!end.ends_with(THINK_CLOSE)).then(|| end.ends_with(THINK_OPEN)),
    }
}

fn top_logprobs(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let top = fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let wanted = fields.flag("logprobs", false)?;
    if top > 0 && !wanted {
        return Err(ApiError::invalid("top_logprobs", "`top_logprobs` needs `logprobs: true`."));
    }
    Ok(wanted.then_some(top))
}
