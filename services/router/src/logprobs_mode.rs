//! `logprobs_mode` in messages, and on nodes of earlier releases.

use tandem_domain::LogprobsMode;
use tandem_proto::v1::{self, GenerateRequest};

use crate::directory::NodeLease;
use crate::error::{ErrorKind, RouterError, invalid};

const PARAM: &str = "logprobs_mode";

/// The value of a message's field.
pub fn encode(mode: LogprobsMode) -> i32 {
    match mode {
        LogprobsMode::Raw => v1::LogprobsMode::Raw.into(),
        LogprobsMode::Processed => v1::LogprobsMode::Processed.into(),
    }
}

/// The value of a message's field for one of vLLM's names, or for none.
pub fn parse(name: Option<String>) -> Result<i32, RouterError> {
    let Some(name) = name else { return Ok(v1::LogprobsMode::Unspecified.into()) };
    Ok(encode(name.parse()?))
}

/// Gives a request that names no mode the router's, and refuses a mode that this release lacks.
pub fn fill_in(message: &mut GenerateRequest, default: LogprobsMode) -> Result<(), RouterError> {
    let value = message.logprobs_mode;
    let asked = v1::LogprobsMode::try_from(value).map_err(|_| {
        let allowed = "LOGPROBS_MODE_RAW or LOGPROBS_MODE_PROCESSED";
        invalid(PARAM, format!("{PARAM} is {value}; set it to {allowed}"))
    })?;
    if asked == v1::LogprobsMode::Unspecified {
        message.logprobs_mode = encode(default);
    }
    Ok(())
}

/// The mode of a request that has been [filled in](fill_in).
pub fn decode(message: &GenerateRequest) -> LogprobsMode {
    match message.logprobs_mode() {
        v1::LogprobsMode::Unspecified | v1::LogprobsMode::Raw => LogprobsMode::Raw,
        v1::LogprobsMode::Processed => LogprobsMode::Processed,
    }
}

/// Refuses a decode node that would ignore the mode and report raw values.
pub fn check_node(mode: LogprobsMode, decode: &NodeLease) -> Result<(), RouterError> {
    if mode == LogprobsMode::Raw || decode.has_processed_logprobs {
        return Ok(());
    }
    Err(ErrorKind::Unavailable.error(format!(
        "{} runs an earlier release, which has no processed_logprobs; send the request again once \
         the decode nodes are upgraded",
        decode.assignment.node
    )))
}
