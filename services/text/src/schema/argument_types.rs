//! The types of a tool's arguments. In an XML call every value is text, and only the schema says
//! which are numbers. The grammar and the parser both follow these types.

use std::collections::HashMap;

use serde_json::Value;

use super::branch::{ANY, BOOLEAN, Branch, NULL, OBJECT, Reader, STRING, Types, type_of};
use super::budget::Budget;
use super::members::Members;
use crate::Tool;

/// The budget's steps for all of a request's tools. Past the budget, a value may have more types.
const STEPS: usize = 1_000_000;

/// The JSON types that a value may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ValueTypes(Types);

/// Models also write these.
const PYTHON_CONSTANTS: [(&str, Value); 3] =
    [("None", Value::Null), ("True", Value::Bool(true)), ("False", Value::Bool(false))];

impl ValueTypes {
    pub const ANY: Self = Self(ANY);

    fn new(types: Types) -> Self {
        Self(if types == 0 { ANY } else { types })
    }

    /// Python's words that are read as `null` or a boolean, and not as a string. Where a string is
    /// allowed too, they count only for a model whose template `shows_python`.
    pub fn python_literals(
        self,
        shows_python: bool,
    ) -> impl Iterator<Item = (&'static str, Value)> {
        PYTHON_CONSTANTS.into_iter().filter(move |(_, value)| {
            !self.has_string() || (shows_python && type_of(value) & self.0 != 0)
        })
    }

    pub fn is_only_string(self) -> bool {
        self.0 == STRING
    }

    pub fn has_string(self) -> bool {
        self.0 & STRING != 0
    }

    /// Whether text that is JSON is read as such. An optional string keeps its quotes and digits.
    pub fn takes_json(self) -> bool {
        !self.has_string() || self.0 & !(STRING | NULL | BOOLEAN) != 0
    }

    /// The words that are read as `null` or a boolean, and not as a string.
    pub fn literals(self) -> impl Iterator<Item = Value> {
        let all = [Value::Null, true.into(), false.into()];
        all.into_iter().filter(move |value| type_of(value) & self.0 != 0)
    }

    /// The JSON for a value's text. Text that fits none of the types is kept as a string.
    pub fn to_json(self, text: &str, shows_python: bool) -> String {
        let trimmed = if self.has_string() { text } else { text.trim() };
        if let Some((_, value)) =
            self.python_literals(shows_python).find(|(word, _)| *word == trimmed)
        {
            return value.to_string();
        }
        if !self.has_string() && serde_json::from_str::<Value>(trimmed).is_ok() {
            return trimmed.into();
        }
        let is_allowed = |value: Value| type_of(&value) & self.0 != 0;
        let is_json = match self.takes_json() {
            true => text.trim() == text && serde_json::from_str(text).is_ok_and(is_allowed),
            false => self.literals().any(|literal| literal.to_string().as_str() == text),
        };
        if is_json { text.into() } else { Value::from(text).to_string() }
    }
}

/// The types of the properties of one object schema.
pub(crate) struct ArgumentTypes {
    named: HashMap<String, ValueTypes>,
    unnamed: ValueTypes,
}

fn types_of<'a>(schemas: &[&'a Value], reader: &mut Reader<'a>) -> Types {
    let branches = reader.branches(schemas);
    let of_branch = |branch: &Branch<'a>| match reader.constants(branch) {
        Some(constants) => constants.into_iter().fold(0, |all, value| all | type_of(value)),
        None => reader.types(branch),
    };
    branches.iter().map(of_branch).fold(0, |all, types| all | types)
}

impl ArgumentTypes {
    fn any() -> Self {
        Self { named: HashMap::new(), unnamed: ValueTypes::ANY }
    }

    fn new(schema: &Value, budget: &mut Budget) -> Self {
        let mut reader = Reader::new(schema, budget);
        let mut named = HashMap::<&str, Types>::new();
        let mut unnamed = 0;
        for branch in reader.branches(&[schema]) {
            if reader.types(&branch) & OBJECT == 0 {
                continue;
            }
            let Some(mut members) = Members::read(&branch, 1, &mut reader) else {
                return Self::any();
            };
            for (_, schemas) in members.unnamed(&mut reader) {
                unnamed |= types_of(&schemas, &mut reader);
            }
            for name in &members.names {
                *named.entry(name).or_default() |= types_of(&members.schemas_of(name), &mut reader);
            }
        }
        let named = named.into_iter().map(|(name, types)| (name.into(), ValueTypes::new(types)));
        Self { named: named.collect(), unnamed: ValueTypes::new(unnamed) }
    }

    pub fn of(&self, key: &str) -> ValueTypes {
        self.named.get(key).copied().unwrap_or(self.unnamed)
    }

    pub fn of_unnamed(&self) -> ValueTypes {
        self.unnamed
    }
}

/// The types of each tool's arguments, by the tool's name.
pub(crate) struct ToolTypes {
    by_name: HashMap<String, ArgumentTypes>,
    unknown: ArgumentTypes,
}

impl ToolTypes {
    pub fn new(tools: &[Tool]) -> Self {
        let mut budget = Budget(STEPS);
        let read = |tool: &Tool| {
            Some((tool.name.clone(), ArgumentTypes::new(tool.parameters.as_ref()?, &mut budget)))
        };
        Self { by_name: tools.iter().filter_map(read).collect(), unknown: ArgumentTypes::any() }
    }

    pub fn of(&self, tool: &str) -> &ArgumentTypes {
        self.by_name.get(tool).unwrap_or(&self.unknown)
    }
}
