//! Figures beside their targets.

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Report {
    pub has_missed: bool,
}

impl Report {
    /// Prints the median of `values`, and holds it to `target`. Returns that median.
    pub fn line(
        &mut self,
        name: &str,
        values: impl IntoIterator<Item = f64>,
        target: Target,
    ) -> f64 {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        let range = if last > 0 {
            format!("[{:.2}, {:.2}]", values[0], values[last])
        } else {
            String::new()
        };
        let verdict = match target {
            Target::None => None,
            Target::AtLeast(bound) => Some((median >= bound, format!("at least {bound}"))),
            Target::AtMost(bound) => {
                Some((median <= bound, format!("at most {}", (bound * 1e3).round() / 1e3)))
            }
        };
        self.has_missed |= matches!(verdict, Some((false, _)));
        let verdict = verdict
            .map(|(is_met, bound)| format!("{bound}: {}", if is_met { "met" } else { "MISSED" }));
        println!(
            "{}",
            format!("  {name:<46}{median:>8.2}  {range:<20}{}", verdict.unwrap_or_default())
                .trim_end()
        );
        median
    }
}
