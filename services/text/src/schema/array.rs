//! Arrays.

use serde_json::Value;

use super::branch::{Branch, Count, Reader, allows_all};
use super::cfg::{Rules, Sequence, Symbol};

/// The budget's steps for an item that has a schema of its own.
const ITEM_STEPS: usize = 20;

/// A schema's leading items, and the schema of the rest, in the spelling of any draft.
pub fn items(schema: &Value) -> (&[Value], Option<&Value>) {
    match (&schema["items"], &schema["prefixItems"]) {
        (Value::Array(leading), _) => (leading, schema.get("additionalItems")),
        (_, Value::Array(leading)) => (leading, schema.get("items")),
        _ => (&[], schema.get("items")),
    }
}

/// The limits on the number of items. It also records the keywords that are not enforced.
pub fn length<'a>(branch: &Branch<'a>, reader: &mut Reader<'a>) -> Count {
    let Count { mut min, max } = reader.count(branch, ["minItems", "maxItems"]);
    reader
        .skip_unless(branch, "uniqueItems", |unique| *unique == false || matches!(max, Some(..=1)));
    reader.skip_unless(branch, "unevaluatedItems", allows_all);
    for part in branch.parts.iter().filter(|part| part.get("contains").is_some()) {
        let least = part.get("minContains").map_or(Some(1), Value::as_u64);
        match (least, part.get("maxContains")) {
            (Some(0), None) => {}
            (Some(1), None) if allows_all(&part["contains"]) => min = min.max(1),
            _ => reader.skip("contains"),
        }
    }
    Count { min, max }
}

pub fn alternatives<'a>(
    branch: &Branch<'a>,
    reader: &mut Reader<'a>,
    rules: &mut Rules<'a>,
) -> Vec<Sequence> {
    let Count { min, max } = length(branch, reader);
    if max.is_some_and(|max| max < min) {
        return Vec::new();
    }
    let mut parts = Vec::from_iter(branch.parts.iter().copied().map(items));
    let longest = parts.iter().map(|(leading, _)| leading.len()).max().unwrap_or(0);
    if !reader.spend(longest * (ITEM_STEPS + parts.len())) {
        parts.retain(|(leading, _)| leading.is_empty());
    }
    // The first item has no comma, so it counts as a leading one.
    let leading = parts.iter().map(|(leading, _)| leading.len()).fold(1, usize::max);
    let leading = leading.min(max.unwrap_or(usize::MAX));
    let item = |index: usize, rules: &mut Rules<'a>| {
        let schemas = parts.iter().filter_map(|(leading, rest)| leading.get(index).or(*rest));
        Symbol::Rule(rules.value(schemas.collect()))
    };

    let marks = rules.punctuation(['[', ']']);
    let further = vec![marks.comma, item(leading, rules)];
    let further = Symbol::Repeat {
        rule: rules.add(vec![further]),
        min: min.saturating_sub(leading),
        max: max.map(|max| max - leading),
    };
    // What may follow once so many items are written, from the last back to none.
    let mut rest =
        if leading > 0 { vec![vec![further, marks.close]] } else { vec![vec![marks.close_empty]] };
    for written in (0..leading).rev() {
        let next = [item(written, rules), Symbol::Rule(rules.add(rest))];
        rest = vec![(written > 0).then_some(marks.comma).into_iter().chain(next).collect()];
        if written >= min {
            rest.push(vec![if written > 0 { marks.close } else { marks.close_empty }]);
        }
    }
    vec![vec![marks.open, Symbol::Rule(rules.add(rest))]]
}
