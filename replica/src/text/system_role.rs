//! Where a chat template takes system messages, found by having it write some.

use super::call_style::probe_tool;
use super::template::PROBE;
use super::{ChatTemplate, TemplateInput, template_message};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SystemRole {
    /// The template refuses or drops a system message.
    Nowhere,
    /// It takes one at the start. It refuses or drops the others, or moves them to the front.
    First,
    /// As `First`, but it writes that one into the last message, and only if that is the user's.
    InLastMessage,
    /// It writes each one where it stands.
    Anywhere,
}

impl SystemRole {
    pub(super) fn of(template: &ChatTemplate) -> Self {
        let render = |roles: &[&str], tools| {
            let numbered = roles.iter().zip(0..);
            let messages =
                numbered.map(|(role, at)| template_message(role, format!("{PROBE}{at}")));
            let input = TemplateInput { messages: messages.collect(), tools, ..Default::default() };
            template.render(input).unwrap_or_default()
        };
        if !render(&["system", "user"], None).contains(&format!("{PROBE}0")) {
            return Self::Nowhere;
        }
        let answered = render(&["system", "user", "assistant"], None);
        if !answered.is_empty() && !answered.contains(&format!("{PROBE}0")) {
            return Self::InLastMessage;
        }
        let roles = ["system", "system", "user", "system", "assistant", "system", "user"];
        let keeps_order = |tools| {
            let prompt = render(&roles, tools);
            let places = (0..roles.len()).map(|at| prompt.find(&format!("{PROBE}{at}")));
            places.collect::<Option<Vec<_>>>().is_some_and(|places| places.is_sorted())
        };
        let is_anywhere = keeps_order(None) && keeps_order(Some(vec![probe_tool()]));
        if is_anywhere { Self::Anywhere } else { Self::First }
    }
}
