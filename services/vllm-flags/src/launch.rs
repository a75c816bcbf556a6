//! What a launch line comes to.

/// The settings of `tandem up` that a launch line stands for. It may hold keys, and so has no `Debug`.
#[derive(Default)]
pub struct Launch {
    /// Each as `--flag` or `--flag=value`.
    pub args: Vec<String>,
    /// Variables that the Hub's client has to find in the environment.
    pub variables: Vec<(&'static str, String)>,
    /// A method with which vLLM would quantize a plain checkpoint, which Tandem has to refuse.
    pub expected_quantization: Option<String>,
    /// Each reason, with the settings that are skipped for it.
    skipped: Vec<(String, Vec<String>)>,
}

impl Launch {
    /// Lines that name all that was skipped.
    pub fn warnings(&self) -> Vec<String> {
        let line = |(reason, settings): &(String, Vec<String>)| {
            format!("skipping {}: {reason}", settings.join(", "))
        };
        self.skipped.iter().map(line).collect()
    }

    pub(crate) fn skip(&mut self, setting: &str, reason: &str) {
        match self.skipped.iter_mut().find(|(known, _)| known == reason) {
            Some((_, settings)) => settings.push(setting.into()),
            None => self.skipped.push((reason.into(), vec![setting.into()])),
        }
    }

    /// Whether this flag of `tandem up` has a value already.
    pub(crate) fn has(&self, flag: &str) -> bool {
        let start = format!("--{flag}=");
        self.args.iter().any(|arg| arg.starts_with(&start))
    }

    pub(crate) fn push(&mut self, flag: &str, value: &str) {
        self.args.push(format!("--{flag}={value}"));
    }

    /// Sets a flag of `tandem up` for vLLM's `setting`, unless the line has that flag too.
    pub(crate) fn map(&mut self, setting: &str, flag: &str, value: &str) {
        if self.has(flag) {
            return self.skip(setting, &format!("--{flag} is given too"));
        }
        self.push(flag, value);
    }
}
