//! What the guard tells the routes of a call.

use std::time::Instant;

use tandem_security::Caller;
use tandem_telemetry::Origin;

/// What the routes learn of a call that has passed.
#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    pub origin: Origin,
    pub arrived: Instant,
}
