//! JavaScript's regular expressions, which JSON Schema uses, in the syntax of Rust's.
//!
//! Rust's has no look-around or back-reference, so each becomes a named group. No other group captures.

/// How the names of the groups for `(?=…)` and `(?!…)` begin.
pub const AHEAD: &str = "ahead";
pub const NOT_AHEAD: &str = "not_ahead";
const OTHER: &str = "other";

const SPACE: &str = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff";

struct Scanner<'a>(&'a str);

/// What an escape or a character stands for.
enum Atom {
    Char(char),
    /// In Rust's syntax.
    Class(String),
}

impl Atom {
    fn text(&self) -> String {
        match self {
            Self::Char(c) => format!(r"\x{{{:x}}}", u32::from(*c)),
            Self::Class(text) => text.clone(),
        }
    }
}

impl<'a> Scanner<'a> {
    fn next(&mut self) -> Option<char> {
        let c = self.0.chars().next()?;
        self.0 = &self.0[c.len_utf8()..];
        Some(c)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }

    /// The text before `end`, which is taken too.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(end)?;
        Some(before)
    }

    fn hex(&mut self, digits: usize) -> Option<u32> {
        let text;
        (text, self.0) = if self.eat("{") {
            (self.until("}")?, self.0)
        } else {
            self.0.split_at_checked(digits)?
        };
        u32::from_str_radix(text, 16).ok()
    }

    fn unicode_escape(&mut self) -> Option<char> {
        let code = self.hex(4)?;
        if (0xd800..0xdc00).contains(&code) && self.eat(r"\u") {
            return char::decode_utf16([code as u16, self.hex(4)? as u16]).next()?.ok();
        }
        char::from_u32(code)
    }

    /// What follows a backslash, in a class or outside one.
    fn escape(&mut self) -> Option<Atom> {
        let c = self.next()?;
        let class = |members: &str| {
            Atom::Class(format!("[{}{members}]", if c.is_uppercase() { "^" } else { "" }))
        };
        Some(match c {
            'd' | 'D' => class("0-9"),
            'w' | 'W' => class("0-9A-Za-z_"),
            's' | 'S' => class(SPACE),
            'p' | 'P' if self.eat("{") => Atom::Class(format!(r"\{c}{{{}}}", self.until("}")?)),
            'x' => Atom::Char(char::from_u32(self.hex(2)?)?),
            'u' => Atom::Char(self.unicode_escape()?),
            'c' => Atom::Char(char::from(u8::try_from(self.next()?).ok()? % 32)),
            _ => Atom::Char(
                "0btnvfr".find(c).map_or(c, |index| char::from(b"\0\x08\t\n\x0b\x0c\r"[index])),
            ),
        })
    }

    fn class_atom(&mut self) -> Option<Atom> {
        // No part of JavaScript, but whoever writes `[[:alpha:]]` means POSIX's class.
        let name = self
            .0
            .strip_prefix("[:")
            .map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_lowercase()));
        if name.is_some_and(|rest| rest.starts_with(":]")) {
            return Some(Atom::Class(format!("{}:]", self.until(":]")?)));
        }
        match self.next()? {
            '\\' => self.escape(),
            c => Some(Atom::Char(c)),
        }
    }

    /// What follows a `[`.
    fn class(&mut self) -> Option<String> {
        let is_negated = self.eat("^");
        let mut members = String::new();
        while !self.eat("]") {
            let first = self.class_atom()?;
            members += &first.text();
            if !self.0.starts_with("-]") && self.eat("-") {
                let last = self.class_atom()?;
                let is_range = matches!((&first, &last), (Atom::Char(_), Atom::Char(_)));
                members += if is_range { "-" } else { r"\-" };
                members += &last.text();
            }
        }
        Some(match (members.is_empty(), is_negated) {
            (true, true) => "(?s:.)".into(),
            (true, false) => "[a&&b]".into(),
            (false, _) => format!("[{}{members}]", if is_negated { "^" } else { "" }),
        })
    }

    /// What follows a `(`.
    fn group(&mut self) -> Option<String> {
        let number = self.0.len();
        let kinds = [("?=", AHEAD), ("?!", NOT_AHEAD), ("?<=", OTHER), ("?<!", OTHER)];
        if let Some((_, name)) = kinds.into_iter().find(|(start, _)| self.eat(start)) {
            return Some(format!("(?P<{name}{number}>"));
        }
        if self.eat("?<") || self.eat("?P<") {
            self.until(">")?;
        }
        Some(if self.0.starts_with('?') { "(" } else { "(?:" }.into())
    }

    /// What follows a `{`, which is itself unless a count follows.
    fn brace(&mut self) -> String {
        let rest = self.0.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let is_count = self.0.starts_with(|c: char| c.is_ascii_digit()) && rest.starts_with('}');
        if is_count { "{" } else { r"\{" }.into()
    }

    /// What follows a backslash outside a class.
    fn outer_escape(&mut self) -> Option<String> {
        let assertions = [("b", r"\b"), ("B", r"\B"), ("A", "^"), ("Z", "$"), ("z", "$")];
        if let Some((_, text)) = assertions.into_iter().find(|(letter, _)| self.eat(letter)) {
            return Some(text.into());
        }
        if self.eat("k<") {
            self.until(">")?;
        } else if self.0.starts_with(|c| ('1'..='9').contains(&c)) {
            self.next();
        } else {
            return self.escape().map(|atom| atom.text());
        }
        Some(format!("(?:(?P<{OTHER}{}>)(?s:.*))", self.0.len()))
    }
}

/// `None` if it ends too early, or names no character.
pub fn translate(source: &str) -> Option<String> {
    let mut scanner = Scanner(source);
    let mut rust = String::new();
    while let Some(c) = scanner.next() {
        match c {
            '\\' => rust += &scanner.outer_escape()?,
            '[' => rust += &scanner.class()?,
            '(' => rust += &scanner.group()?,
            '{' => rust += &scanner.brace(),
            _ => rust.push(c),
        }
    }
    Some(rust)
}
