//! The Lark rules for harmony's messages, around the rules `structure` and `call`.

use super::tokens::{CHANNEL, CONSTRAIN, END, MESSAGE, START};
use crate::Turn;
use crate::dialect::Ending;
use crate::schema::quoted;

/// A call's header, with the recipient before the channel or after it.
pub fn call_header(name: &str) -> String {
    let recipient = quoted(&format!(" to=functions.{name}"));
    let channel_and_recipient = quoted(&format!("commentary to=functions.{name}"));
    format!(
        "({recipient} {CHANNEL} \"commentary\" | {CHANNEL} {channel_and_recipient}) \
         content_type? {MESSAGE}"
    )
}

/// Defines `start`.
pub fn start(turn: Turn, ending: Ending) -> String {
    // A model that is kept from its usual ending could add free messages for ever, so it gets one.
    let free_messages = match ending {
        Ending::TextOrCall => "(analysis | preamble)*",
        Ending::Call | Ending::Structure | Ending::StructureOrCall => "analysis?",
    };
    let (final_header, call) = match turn {
        Turn::New | Turn::Closed => ("final_header", "call"),
        Turn::Continued => ("", "next_message call"),
    };
    let last_message = match ending {
        Ending::Call => call.into(),
        Ending::Structure => format!("{final_header} structure"),
        Ending::StructureOrCall => format!("{final_header} structure | {call}"),
        Ending::TextOrCall => format!("{final_header} TEXT? | {call}"),
    };
    let start = match turn {
        Turn::New => format!("{free_messages} ({last_message})"),
        Turn::Closed => format!("{START} \"assistant\" {free_messages} ({last_message})"),
        Turn::Continued => last_message,
    };
    format!(
        r#"start: {start}
analysis: {CHANNEL} "analysis" {MESSAGE} TEXT? next_message
preamble: {CHANNEL} "commentary" {MESSAGE} TEXT? next_message
final_header: {CHANNEL} "final" content_type? {MESSAGE}
next_message: {END} {START} "assistant"
content_type: " json" | " "? {CONSTRAIN} "json"
TEXT: /(?s:.+)/"#
    )
}
