//! The first step of planning, and the only one in which a chat differs from plain prompts.

use plimsoll_protocol::ApiError;

use super::chat;
use super::errors::Wording;
use super::model::ServedModel;
use super::request::{ChatInput, PromptInput, TokenizeOptions, ToolChoice, ToolOptions};
use super::tools::ToolPlan;
use crate::text::ReasoningStart;

/// A request's prompts, and what their answers may hold beside text.
pub struct PreparedInput {
    /// Each prompt, and the text that an echo repeats. Without one, it is decoded from the tokens.
    pub prompts: Vec<(PromptInput, Option<String>)>,
    pub tokenization: TokenizeOptions,
    pub tools: ToolPlan,
    pub reasoning: Option<ReasoningStart>,
}

impl PreparedInput {
    pub fn from_prompts(
        prompts: Vec<PromptInput>,
        tokenization: TokenizeOptions,
        echo: bool,
    ) -> Self {
        let echoes_text = echo && tokenization.truncate.is_none();
        let prompts = prompts.into_iter().map(|prompt| match prompt {
            PromptInput::Text(text) if echoes_text => (PromptInput::Text(text.clone()), Some(text)),
            prompt => (prompt, None),
        });
        let (prompts, tools) = (prompts.collect(), ToolPlan::default());
        Self { prompts, tokenization, tools, reasoning: None }
    }

    pub fn from_chat(
        model: &ServedModel,
        chat: ChatInput,
        tools: ToolOptions,
        tokenization: TokenizeOptions,
        has_shape: bool,
        wording: &Wording,
    ) -> Result<Self, ApiError> {
        let template = model.template(wording)?;
        let may_call = tools.choice != ToolChoice::Never;
        let tools = ToolPlan::new(template, tools, has_shape, wording)?;
        let chat = chat::render(template, chat, may_call, wording)?;
        // A grammar can leave the reasoning free only if a token ends it.
        let has_grammar = has_shape || tools.grammar.is_some();
        Ok(Self {
            prompts: vec![(PromptInput::Text(chat.prompt), Some(chat.assistant_text))],
            tokenization: tokenization.for_chat(),
            tools,
            reasoning: chat.reasoning.filter(|_| !has_grammar || model.think_tokens.is_some()),
        })
    }
}
