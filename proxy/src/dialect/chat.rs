//! OpenAI's chat API, `/v1/chat/completions`.

use super::choices::ChoicesDialect;

pub const CHAT: ChoicesDialect = ChoicesDialect { prompt_count: |_| 1 };
