//! An answer's figures, summed over its attempts.

use tandem_proto::internal::Tokens;
use tandem_proto::v1::Figures;

/// Figures, with the tokens that they are for.
type Account = (Figures, usize);

#[derive(Default)]
pub struct FigureTotals {
    tokens: usize,
    /// Attempts that gave tokens and were cut short.
    pub resumptions: u32,
    /// For those together.
    earlier: Option<Account>,
    /// For the attempt that is running, once it has given tokens.
    latest: Option<Figures>,
}

impl FigureTotals {
    pub fn note(&mut self, step: &Tokens) {
        self.tokens += step.tokens.len();
        self.latest = step.figures;
    }

    /// The running attempt was cut short.
    pub fn interrupt(&mut self) {
        if let Some(figures) = self.figures() {
            self.earlier = Some((figures, self.tokens));
            self.latest = None;
            self.resumptions += 1;
        }
    }

    /// For all attempts together, once the running one has given tokens.
    pub fn figures(&self) -> Option<Figures> {
        let latest = self.latest?;
        let Some((earlier, len)) = self.earlier else { return Some(latest) };
        let steps = |of: Figures, tokens: usize| tokens as f64 / of.accept_length.max(1.0);
        let steps = steps(earlier, len) + steps(latest, self.tokens - len);
        Some(Figures {
            // What a later node had cached may reach past the prompt.
            cached_tokens: earlier.cached_tokens,
            kv_bytes: earlier.kv_bytes + latest.kv_bytes,
            transfer_seconds: earlier.transfer_seconds + latest.transfer_seconds,
            drafted_tokens: earlier.drafted_tokens + latest.drafted_tokens,
            accepted_tokens: earlier.accepted_tokens + latest.accepted_tokens,
            accept_length: self.tokens as f64 / steps,
            draft_time_share: latest.draft_time_share,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_cover_every_attempt_that_gave_tokens() {
        let step = |tokens, cached_tokens, accept_length| Tokens {
            tokens: vec![Default::default(); tokens],
            figures: Some(Figures {
                cached_tokens,
                accept_length,
                kv_bytes: 5,
                ..Default::default()
            }),
            ..Default::default()
        };
        let mut totals = FigureTotals::default();
        totals.interrupt();
        totals.note(&step(6, 16, 3.0));
        totals.interrupt();
        totals.interrupt();
        totals.note(&step(2, 32, 1.0));
        let Figures { cached_tokens, accept_length, kv_bytes, .. } = totals.figures().unwrap();
        assert_eq!((totals.resumptions, cached_tokens, accept_length, kv_bytes), (1, 16, 2.0, 10));
    }
}
