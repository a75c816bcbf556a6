//! Finds what a `$ref` names, within the schema's own document.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

pub struct Refs<'a> {
    root: &'a Value,
    /// Subschemas by their `$id`, and by the last segment of it, which is how a relative one is written.
    resources: HashMap<&'a str, &'a Value>,
    anchors: HashMap<&'a str, &'a Value>,
    /// For each schema with a `$ref`, the nearest one around it that has an `$id`.
    enclosing: HashMap<*const Value, &'a Value>,
}

fn last_segment(uri: &str) -> &str {
    uri.rsplit('/').next().unwrap_or(uri)
}

impl<'a> Refs<'a> {
    pub fn new(root: &'a Value) -> Self {
        let mut refs = Self {
            root,
            resources: HashMap::new(),
            anchors: HashMap::new(),
            enclosing: HashMap::new(),
        };
        refs.index(root, root);
        refs
    }

    fn index(&mut self, value: &'a Value, mut resource: &'a Value) {
        let id = value["$id"].as_str().or(value["id"].as_str()).unwrap_or_default();
        let (uri, fragment) = id.split_once('#').unwrap_or((id, ""));
        if !uri.is_empty() && fragment.is_empty() {
            resource = value;
            self.resources.insert(uri, value);
            self.resources.entry(last_segment(uri)).or_insert(value);
        }
        for anchor in [fragment].into_iter().chain(value["$anchor"].as_str()) {
            self.anchors.entry(anchor).or_insert(value);
        }
        if value["$ref"].is_string() {
            self.enclosing.insert(value, resource);
        }
        let items = value.as_array().into_iter().flatten();
        let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
        items.chain(fields).for_each(|child| self.index(child, resource));
    }

    /// The target of the `$ref` in `schema`.
    pub fn target(&self, schema: &Value) -> Option<&'a Value> {
        let reference = schema["$ref"].as_str()?;
        let (uri, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = match uri {
            "" => self.enclosing.get(&std::ptr::from_ref(schema))?,
            _ if uri.contains("://") => {
                let is_relative = |found: &&&Value| {
                    !found["$id"]
                        .as_str()
                        .or(found["id"].as_str())
                        .is_some_and(|id| id.contains("://"))
                };
                self.resources
                    .get(uri)
                    .or(self.resources.get(last_segment(uri)).filter(is_relative))?
            }
            _ => self.resources.get(uri).or(self.resources.get(last_segment(uri)))?,
        };
        let fragment = percent_decode_str(fragment).decode_utf8().ok()?;
        match fragment.chars().next() {
            None => Some(resource),
            // Schemas that give every part an id still mean the root.
            Some('/') => resource
                .pointer(&fragment)
                .or(self.root.pointer(&fragment).filter(|_| uri.is_empty())),
            Some(_) => self.anchors.get(&*fragment).copied(),
        }
    }
}
