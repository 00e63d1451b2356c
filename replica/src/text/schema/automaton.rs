//! Removes look-ahead from a regular expression: Brzozowski derivatives give its automaton, and
//! state elimination turns that back into an expression.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::raw::DerivCache;
use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

use super::pattern::is_regular;
use super::{MAX_PATTERN_BYTES, SchemaBudget};

const MAX_STATES: usize = 200;
const TOO_COMPLEX: &str = "a pattern's look-ahead is too complex";

/// For each pair of states, the pattern that leads from the first to the second.
type Edges = BTreeMap<(usize, usize), String>;
const ENTRY: usize = usize::MAX - 1;
const EXIT: usize = usize::MAX;

/// An anchored pattern for the texts in which a search finds each of `patterns`.
pub fn without_lookahead(patterns: &[Expr], budget: &mut SchemaBudget) -> Result<String> {
    let everything = ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]);
    let mut builder =
        AutomatonBuilder { regexes: RegexBuilder::new(), alphabet: vec![everything], budget };
    let mut all = Vec::new();
    for pattern in patterns {
        // A match at the start may pass `^`, and one after some character may not.
        let at_start = builder.followed_by(pattern, ExprRef::ANY_BYTE_STRING, MatchStart::Start)?;
        let later = builder.followed_by(pattern, ExprRef::ANY_BYTE_STRING, MatchStart::Later)?;
        let later = RegexAst::Concat(vec![RegexAst::Regex("(?s:.+)".into()), node(later)]);
        all.push(RegexAst::Or(vec![node(at_start), later]));
    }
    let start = builder.regexes.mk(&RegexAst::And(all))?;
    let (states, edges) = builder.explore(start)?;
    eliminate(states, edges, budget)
}

/// Where in the text a match begins, which decides whether `^` holds there.
#[derive(Clone, Copy, PartialEq)]
enum MatchStart {
    Start,
    Later,
    Unknown,
}

struct AutomatonBuilder<'a> {
    regexes: RegexBuilder,
    /// The characters, in classes that no part of the pattern tells apart.
    alphabet: Vec<ClassUnicode>,
    budget: &'a mut SchemaBudget,
}

fn node(regex: ExprRef) -> RegexAst {
    RegexAst::ExprRef(regex)
}

impl AutomatonBuilder<'_> {
    /// The texts that begin with a match of `pattern` and go on with `rest`.
    fn followed_by(&mut self, pattern: &Expr, rest: ExprRef, start: MatchStart) -> Result<ExprRef> {
        let anything = ExprRef::ANY_BYTE_STRING;
        let regex = match pattern {
            _ if is_regular(pattern) => {
                self.refine(pattern)?;
                RegexAst::Concat(vec![RegexAst::Regex(source(pattern)), node(rest)])
            }
            Expr::Assertion(Assertion::StartText) if start == MatchStart::Start => node(rest),
            Expr::Assertion(Assertion::StartText) if start == MatchStart::Later => {
                RegexAst::NoMatch
            }
            Expr::Assertion(Assertion::EndText) => {
                RegexAst::And(vec![RegexAst::EmptyString, node(rest)])
            }
            Expr::LookAround(inner, LookAround::LookAhead) => {
                RegexAst::And(vec![node(self.followed_by(inner, anything, start)?), node(rest)])
            }
            Expr::LookAround(inner, LookAround::LookAheadNeg) => {
                let not = RegexAst::Not(node(self.followed_by(inner, anything, start)?).into());
                RegexAst::And(vec![not, node(rest)])
            }
            Expr::Group(inner) => node(self.followed_by(inner, rest, start)?),
            Expr::Repeat { child, lo: 0, hi: 1, .. } => {
                RegexAst::Or(vec![node(self.followed_by(child, rest, start)?), node(rest)])
            }
            Expr::Alt(choices) => {
                let choices =
                    choices.iter().map(|choice| self.followed_by(choice, rest, start).map(node));
                RegexAst::Or(choices.collect::<Result<_>>()?)
            }
            Expr::Concat(items) => {
                let is_empty =
                    |item: &&Expr| matches!(item, Expr::Assertion(_) | Expr::LookAround(..));
                let leading = items.iter().take_while(is_empty).count();
                node(items.iter().enumerate().try_rfold(rest, |rest, (index, item)| {
                    let has_moved = index > leading && start == MatchStart::Start;
                    self.followed_by(
                        item,
                        rest,
                        if has_moved { MatchStart::Unknown } else { start },
                    )
                })?)
            }
            _ => bail!("a pattern has look-behind, `\\b`, a back-reference or repeated look-ahead"),
        };
        self.regexes.mk(&regex)
    }

    /// Splits the alphabet's classes at the boundaries of those in `pattern`.
    fn refine(&mut self, pattern: &Expr) -> Result<()> {
        if pattern.children_iter().next().is_some() {
            return pattern.children_iter().try_for_each(|child| self.refine(child));
        }
        let classes = match regex_syntax::parse(&source(pattern))?.into_kind() {
            HirKind::Empty => Vec::new(),
            HirKind::Class(Class::Unicode(class)) => vec![class],
            HirKind::Literal(literal) => {
                let one = |only| ClassUnicode::new([ClassUnicodeRange::new(only, only)]);
                str::from_utf8(&literal.0)?.chars().map(one).collect()
            }
            _ => bail!(TOO_COMPLEX),
        };
        for class in classes {
            let mut insides = Vec::new();
            for outside in &mut self.alphabet {
                self.budget.spend(outside.ranges().len() + class.ranges().len())?;
                let mut inside = outside.clone();
                inside.intersect(&class);
                outside.difference(&class);
                insides.push(inside);
            }
            self.alphabet.extend(insides);
            self.alphabet.retain(|class| !class.ranges().is_empty());
        }
        Ok(())
    }

    /// Returns the number of states, and the edges.
    fn explore(self, start: ExprRef) -> Result<(usize, Edges)> {
        let (mut regexes, mut derivatives) = (self.regexes.into_exprset(), DerivCache::new());
        let (mut states, mut numbers) = (vec![start], HashMap::from([(start, 0)]));
        let (mut edges, mut spent) = (Edges::from([((ENTRY, 0), String::new())]), 0);
        for from in 0.. {
            let Some(&state) = states.get(from) else { break };
            ensure!(states.len() <= MAX_STATES, TOO_COMPLEX);
            let mut steps = BTreeMap::new();
            for class in &self.alphabet {
                let example = class.ranges()[0].start().to_string();
                let derive = |state, byte| derivatives.derivative(&mut regexes, state, byte);
                let next = example.bytes().fold(state, derive);
                let before = std::mem::replace(&mut spent, regexes.cost());
                self.budget.spend(class.ranges().len() + (spent - before) as usize)?;
                if next != ExprRef::NO_MATCH {
                    let to = *numbers.entry(next).or_insert_with(|| {
                        states.push(next);
                        states.len() - 1
                    });
                    steps.entry(to).or_insert_with(ClassUnicode::empty).union(class);
                }
            }
            for (to, class) in steps {
                edges.insert((from, to), Hir::class(Class::Unicode(class)).to_string());
            }
            if regexes.is_nullable(state) {
                edges.insert((from, EXIT), String::new());
            }
        }
        Ok((states.len(), edges))
    }
}

fn source(regular: &Expr) -> String {
    let mut text = String::new();
    regular.to_str(&mut text, 0);
    text
}

/// State elimination: removes the states one by one, until one edge holds the whole pattern.
fn eliminate(states: usize, mut edges: Edges, budget: &mut SchemaBudget) -> Result<String> {
    let mut left: BTreeSet<_> = (0..states).collect();
    loop {
        // The state with the fewest paths through it adds the least text.
        budget.spend(edges.len())?;
        let mut degrees = HashMap::<_, [usize; 2]>::new();
        for &(from, to) in edges.keys().filter(|(from, to)| from != to) {
            degrees.entry(from).or_default()[0] += 1;
            degrees.entry(to).or_default()[1] += 1;
        }
        let paths = |state: &usize| degrees.get(state).map_or(0, |[out, into]| out * into);
        let Some(state) = left.iter().copied().min_by_key(paths) else { break };
        left.remove(&state);
        let repeat = edges.remove(&(state, state)).map(|edge| format!("(?:{edge})*"));
        let repeat = repeat.unwrap_or_default();
        let into: Vec<_> = edges.extract_if(.., |&(_, to), _| to == state).collect();
        let out: Vec<_> = edges.extract_if(.., |&(from, _), _| from == state).collect();
        for ((from, _), before) in &into {
            for ((_, to), after) in &out {
                let path = format!("{before}{repeat}{after}");
                let other = edges.remove(&(*from, *to));
                let edge =
                    other.map_or_else(|| path.clone(), |other| format!("(?:{other}|{path})"));
                ensure!(edge.len() <= MAX_PATTERN_BYTES, TOO_COMPLEX);
                budget.spend(edge.len())?;
                edges.insert((*from, *to), edge);
            }
        }
    }
    match edges.remove(&(ENTRY, EXIT)) {
        Some(pattern) => Ok(format!("^{pattern}$")),
        None => bail!("no text matches one of its patterns"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every text of up to five of these characters gets the verdict of a backtracking matcher.
    #[test]
    fn the_same_texts_match_without_the_lookahead() {
        let mut texts = vec![String::new()];
        for index in 0..(0..5).map(|length| 5usize.pow(length)).sum() {
            texts.extend(['0', '7', '.', '-', 'é'].map(|last| format!("{}{last}", texts[index])));
        }
        for pattern in [
            r"^(?!^[-+.]*$)[+-]?0*[0-9]*\.?[0-9]*$",
            r"^[+-]?0*(?:[0-9]{0,2}$|(?=[0-9.]{1,3}0*$)[0-9]{0,2}\.[0-9]{0,2}0*$)",
            r"^(?!.*\.\.)(?=.*é).",
            r"7(?!0|$)",
            r"^é(-(?=7)[0-9]*)?$|\.$",
        ] {
            let parsed = Expr::parse_tree(pattern).unwrap().expr;
            let plain = without_lookahead(&[parsed], &mut SchemaBudget::default()).unwrap();
            regex_syntax::parse(&plain).unwrap();
            let [before, after] = [pattern, &plain].map(|p| fancy_regex::Regex::new(p).unwrap());
            for text in &texts {
                let expected = before.is_match(text).unwrap();
                assert_eq!(after.is_match(text).unwrap(), expected, "{pattern} on {text:?}");
            }
        }
    }
}
