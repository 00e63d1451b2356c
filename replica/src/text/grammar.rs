//! Grammars that hold the model's output to a shape, compiled and enforced by llguidance.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, TokenParser};
use serde_json::{Value, json};

use super::schema::{MAX_PATTERN_BYTES, SchemaBudget, narrow};
use super::{CALL_CLOSE, CALL_OPEN, CallFormat, ReasoningStart, Vocabulary};

/// The stack for any thread that compiles or follows a grammar. llguidance recurses once for each
/// property, `$ref` or rule, and an overflow would end the process. Unused pages cost nothing.
pub const GRAMMAR_STACK_BYTES: usize = 256 << 20;

/// A token mask that takes longer than this is slow. A JSON schema's masks take far less, and
/// those of a grammar of single characters far more.
const SLOW_MASK: Duration = Duration::from_millis(2);

const ANY_TEXT: &str = r"/(.|\n)*/";

/// The form that an answer must have.
pub enum OutputShape {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
}

/// The calls that an answer may or must make.
pub struct ToolGrammar {
    pub format: CallFormat,
    pub tools: Vec<ToolSchema>,
    /// The model may answer instead of calling.
    pub optional: bool,
    pub parallel: bool,
}

pub struct ToolSchema {
    pub name: String,
    /// `None` lets the arguments be any object.
    pub schema: Option<Value>,
    /// A binding schema that cannot be enforced is an error. Any other is dropped.
    pub binding: bool,
}

/// Compiles grammars for one vocabulary.
pub struct GrammarCompiler {
    factory: ParserFactory,
    /// The tokens that open and close the model's reasoning.
    think_tokens: Option<[u32; 2]>,
}

impl GrammarCompiler {
    pub fn new(
        vocabulary: &Vocabulary,
        size: usize,
        eos_tokens: &[u32],
        think_tokens: Option<[u32; 2]>,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(!eos_tokens.is_empty(), "the model has no end-of-sequence token");
        let words: Vec<Vec<u8>> = (0..size as u32)
            .map(|id| {
                // No pattern matches a token that is marked as special: a grammar has to name it.
                let is_special = vocabulary.is_special(id)
                    || eos_tokens.contains(&id)
                    || think_tokens.is_some_and(|tokens| tokens.contains(&id));
                let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
                marker.iter().chain(vocabulary.bytes(id)).copied().collect()
            })
            .collect();
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, eos_tokens[0]), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(eos_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, think_tokens })
    }

    /// The grammar leaves the reasoning free, and binds what follows it.
    pub fn compile(
        &self,
        answer: Option<OutputShape>,
        calls: Option<ToolGrammar>,
        reasoning: Option<ReasoningStart>,
    ) -> anyhow::Result<Grammar> {
        let mut lark = match (self.think_tokens, reasoning) {
            (Some([_, close]), Some(ReasoningStart::InPrompt)) => {
                format!(r"start: TEXT <[{close}]> /\n\n/ body")
            }
            (Some([open, close]), Some(ReasoningStart::Optional)) => {
                format!(r"start: (<[{open}]> TEXT <[{close}]> /\n\n/)? body")
            }
            _ => "start: body".to_owned(),
        };
        writeln!(lark, "\nTEXT: {ANY_TEXT}")?;
        let mut parts = Vec::new();
        match &calls {
            Some(calls) => write_calls(&mut lark, calls, answer.is_some())?,
            None => writeln!(lark, "body: @answer")?,
        }
        let mut budget = SchemaBudget::default();
        for (index, tool) in calls.into_iter().flat_map(|calls| calls.tools).enumerate() {
            parts.push(self.arguments(format!("arguments_{index}"), tool, &mut budget)?);
        }
        parts.extend(answer.map(|shape| named_grammar("answer", shape, &mut budget)).transpose()?);
        parts.insert(0, GrammarWithLexer::from_lark(lark));

        let parser = self.parser(parts);
        let mut matcher = Matcher::new(Ok(parser?));
        let mask = matcher.compute_mask_or_eos().map_err(simplify_error)?;
        Ok(Grammar { matcher, mask, slow: Arc::default() })
    }

    fn arguments(
        &self,
        name: String,
        tool: ToolSchema,
        budget: &mut SchemaBudget,
    ) -> anyhow::Result<GrammarWithLexer> {
        match tool.schema.map(|schema| named_grammar(&name, OutputShape::Json(schema), budget)) {
            Some(part) if tool.binding => part.map_err(|error| anyhow!("{}: {error}", tool.name)),
            Some(Ok(part)) if self.parser(vec![part.clone()]).is_ok() => Ok(part),
            _ => named_grammar(&name, OutputShape::Json(json!({"type": "object"})), budget),
        }
    }

    fn parser(&self, grammars: Vec<GrammarWithLexer>) -> anyhow::Result<TokenParser> {
        self.factory
            .create_parser(TopLevelGrammar { grammars, max_tokens: None })
            .map_err(simplify_error)
    }
}

/// llguidance's errors go on to quote the grammar, and have only a code name for a dead end.
fn simplify_error(error: anyhow::Error) -> anyhow::Error {
    match error.to_string().lines().next().unwrap_or_default() {
        "NoExtension" | "NoExtensionBias" => anyhow!("it leads to a point where no token fits"),
        reason => anyhow!("{reason}"),
    }
}

/// Writes the Lark rule `body` for an answer that may or must be tool calls.
fn write_calls(lark: &mut String, calls: &ToolGrammar, has_answer_shape: bool) -> std::fmt::Result {
    let (key, open, close, between) = match calls.format {
        CallFormat::Hermes => {
            ("arguments", format!("{CALL_OPEN}\n"), format!("\n{CALL_CLOSE}"), "\n")
        }
        CallFormat::Llama => ("parameters", String::new(), String::new(), "; "),
    };
    let choices = calls.tools.iter().enumerate().map(|(index, ToolSchema { name, .. })| {
        let head = format!(r#"{{"name": {}, "{key}": "#, json!(name));
        format!("{} @arguments_{index}", json!(head))
    });
    writeln!(lark, "call: ({}) {}", alternation(choices), json!(format!("}}{close}")))?;
    let more = format!("({} call)*", json!(format!("{between}{open}")));
    writeln!(lark, "calls: call {}", if calls.parallel { &more } else { "" })?;

    let opened =
        if open.is_empty() { "calls".to_owned() } else { format!("{} calls", json!(open)) };
    match calls.format {
        _ if !calls.optional => writeln!(lark, "body: {opened}"),
        _ if has_answer_shape => writeln!(lark, "body: {opened} | @answer"),
        CallFormat::Hermes => {
            writeln!(lark, "lead[lazy]: TEXT {}", json!(CALL_OPEN))?;
            writeln!(lark, r#"body: lead "\n" calls | TEXT"#)
        }
        CallFormat::Llama => writeln!(lark, r"body: calls | /[^{{](.|\n)*/"),
    }
}

fn alternation(alternatives: impl Iterator<Item = String>) -> String {
    alternatives.collect::<Vec<_>>().join(" | ")
}

fn named_grammar(
    name: &str,
    shape: OutputShape,
    budget: &mut SchemaBudget,
) -> anyhow::Result<GrammarWithLexer> {
    let grammar = match shape {
        OutputShape::Json(mut schema) => {
            narrow(&mut schema, budget)?;
            GrammarWithLexer::from_json_schema(schema)
        }
        OutputShape::Regex(source) | OutputShape::Lark(source)
            if source.len() > MAX_PATTERN_BYTES =>
        {
            bail!("it has over {MAX_PATTERN_BYTES} bytes")
        }
        OutputShape::Regex(pattern) => GrammarWithLexer::from_regex(&pattern),
        OutputShape::Choice(choices) => {
            let choices = alternation(choices.into_iter().map(|choice| json!(choice).to_string()));
            GrammarWithLexer::from_lark(format!("start: CHOICE\nCHOICE: {choices}"))
        }
        OutputShape::Lark(source) => GrammarWithLexer::from_lark(source),
    };
    Ok(GrammarWithLexer { name: Some(name.to_owned()), ..grammar })
}

/// One sequence's position in a grammar. Clones share the automaton that is built as they go.
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    mask: SimpleVob,
    /// Whether masks are slow. Clones share it, so that one choice finds out for all of a request's.
    slow: Arc<AtomicBool>,
}

impl Grammar {
    /// One bit for each token that may come next.
    pub fn mask(&self) -> &[u32] {
        self.mask.as_slice()
    }

    pub fn allows(&self, token: u32) -> bool {
        self.mask.is_allowed(token)
    }

    /// Returns whether the output is complete. If not, [`Self::update_mask`] must follow.
    pub fn advance(&mut self, token: u32) -> anyhow::Result<bool> {
        self.matcher.consume_token(token).map_err(simplify_error)?;
        Ok(self.matcher.is_stopped())
    }

    pub fn update_mask(&mut self) -> anyhow::Result<()> {
        let started = Instant::now();
        let mask = self.matcher.compute_mask();
        self.slow.store(started.elapsed() > SLOW_MASK, Relaxed);
        self.mask = mask.map_err(simplify_error)?;
        Ok(())
    }

    /// Whether the latest mask took long.
    pub fn is_slow(&self) -> bool {
        self.slow.load(Relaxed)
    }
}
