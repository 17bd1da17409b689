//! Which rule decides on an operator.
//!
//! Rules with the same pattern form a group, which stands where its first rule stood. A `*` rule
//! empties its group, and any other replaces the group's rule for the same operation. The last rule
//! that applies then wins.

use std::collections::HashMap;

use fancy_regex::Regex;

use super::rule::{ANY, Rule};
use super::validity::Operation;
use crate::model::ir::{Graph, Node, ValueId};
use crate::support::error::{Context, Result, ensure, invalid};

const SCOPE_CHARACTERS: usize = 10_000;

/// What patterns are tested against: the names of the values, each followed by `;`.
pub fn scope(graph: &Graph, values: impl Iterator<Item = ValueId>) -> String {
    let names = values.map(|id| &*graph[id].name).filter(|name| !name.is_empty());
    names.flat_map(|name| name.chars().chain([';'])).take(SCOPE_CHARACTERS).collect()
}

pub fn node_scope(graph: &Graph, node: &Node) -> String {
    let outputs = scope(graph, node.outputs.iter().copied());
    if outputs.is_empty() { scope(graph, node.operands()) } else { outputs }
}

/// The pattern that matches `scope` and nothing else.
pub fn exactly(scope: &str) -> String {
    format!("^{}$", fancy_regex::escape(scope))
}

enum Pattern {
    /// A saved recipe has one of these for each operator, too many to compile and search.
    Exact(String),
    Search(Regex),
}

impl Pattern {
    fn new(regex: &str) -> Result<Self> {
        let mut inner = regex.get(1..regex.len().saturating_sub(1)).unwrap_or_default().chars();
        let unescaped =
            || inner.next().and_then(|c| if c == '\\' { inner.next() } else { Some(c) });
        let literal: String = std::iter::from_fn(unescaped).collect();
        if exactly(&literal) == regex {
            return Ok(Self::Exact(literal));
        }
        let compiled = Regex::new(regex).map(Self::Search);
        compiled.map_err(|error| invalid!("`{regex}` is not a regular expression: {error}"))
    }

    fn matches(&self, scope: &str) -> Result<bool> {
        match self {
            Self::Exact(literal) => Ok(literal == scope),
            Self::Search(regex) => regex.is_match(scope).map_err(|error| invalid!("{error}")),
        }
    }
}

/// An operator, or the inputs or outputs of a graph.
pub struct Subject {
    pub operation: Operation,
    pub scope: String,
    pub position: Option<[usize; 2]>,
    /// Whether litert-quantizer leaves it alone for where it is, so that only a rule which names its
    /// operation and skips the checks can reach it.
    pub is_sheltered: bool,
}

pub struct Member<'a> {
    /// The rule's place in its file, from 1.
    pub number: usize,
    pub rule: &'a Rule,
    /// None for `*`.
    operation: Option<Operation>,
    pattern: Pattern,
    pub has_applied: bool,
}

impl<'a> Member<'a> {
    fn new(number: usize, rule: &'a Rule) -> Result<Self> {
        let name = &rule.operation;
        let operation = Operation::named(&rule.operation);
        ensure!(
            operation.is_some() || name == ANY,
            "the operation `{name}` is not `*`, INPUT, OUTPUT or an operator, such as CONV_2D"
        );
        ensure!(
            operation.is_none_or(|operation| rule.is_valid_for(operation)),
            "{name} does not take this op_config with {}; set `skip_checks` to insist",
            rule.algorithm_key
        );
        Ok(Self {
            number,
            rule,
            operation,
            pattern: Pattern::new(&rule.regex)?,
            has_applied: false,
        })
    }

    fn applies(&self, subject: &Subject) -> Result<bool> {
        let insists = self.rule.op_config.as_ref().is_none_or(|config| config.skip_checks);
        let covers = match self.operation {
            Some(operation) => operation == subject.operation && (insists || !subject.is_sheltered),
            None => subject.operation.is_listed() && !subject.is_sheltered,
        };
        Ok(covers
            && (self.rule.position.is_none() || self.rule.position == subject.position)
            && self.pattern.matches(&subject.scope)?
            && self.rule.is_valid_for(subject.operation))
    }
}

/// The rules that survive, from the weakest to the strongest.
pub struct Ranking<'a> {
    pub members: Vec<Member<'a>>,
    /// The numbers of the other rules, each with that of the rule which replaced it.
    pub replaced: Vec<[usize; 2]>,
}

impl<'a> Ranking<'a> {
    pub fn new(rules: &'a [Rule]) -> Result<Self> {
        let mut groups = Vec::<Vec<Member>>::new();
        let mut places = HashMap::new();
        let mut replaced = Vec::new();
        for (number, rule) in (1..).zip(rules) {
            let new = Member::new(number, rule).at(|| format!("rule {number}"))?;
            let place = *places.entry((&rule.regex, rule.position)).or_insert_with(|| {
                groups.push(Vec::new());
                groups.len() - 1
            });
            let group = &mut groups[place];
            let gone = match group.iter().position(|old| old.operation == new.operation) {
                _ if new.operation.is_none() => 0..group.len(),
                Some(at) => at..at + 1,
                None => group.len()..group.len(),
            };
            replaced.extend(group.splice(gone, [new]).map(|old| [old.number, number]));
        }
        Ok(Self { members: groups.into_iter().flatten().collect(), replaced })
    }

    pub fn winner(&mut self, subject: &Subject) -> Result<Option<&'a Rule>> {
        let mut winner = None;
        for member in &mut self.members {
            if member.applies(subject).at(|| format!("rule {}", member.number))? {
                winner = Some(member.rule);
                member.has_applied = true;
            }
        }
        Ok(winner)
    }
}
