//! Small random checkpoints, and edits to them.

use std::path::Path;

use serde_json::Value;
pub use tandem_checkpoint::tiny::{Tiny, VOCAB};

/// Sets fields of a JSON file.
pub fn edit_json(path: &Path, changes: &Value) {
    let mut json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(path, json.to_string()).unwrap();
}
