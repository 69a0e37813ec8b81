//! Reads `forms.txt`, and fills in its holes.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::Generator;
use super::scope::Scope;
use crate::tree::{Kind, LEVELS, Node};
use crate::values::Ty;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/differential/generate/forms.txt");

static FORMS: LazyLock<Forms> = LazyLock::new(|| Forms::read(std::fs::read_to_string(FILE).unwrap().leak()));

#[derive(Default)]
struct Forms {
    /// By role and type, with their weights.
    forms: HashMap<(&'static str, &'static str), Vec<(u32, Form)>>,
    words: HashMap<&'static str, &'static str>,
}

#[derive(Clone, Copy)]
pub struct Form {
    binds: u8,
    ours: &'static str,
    theirs: Option<&'static str>,
}

impl Forms {
    fn read(text: &'static str) -> Self {
        let (mut all, mut section) = (Self::default(), Vec::new());
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (first, rest) = line.split_once(' ').unwrap();
            if let Some(role) = first.strip_prefix('[') {
                section = rest.trim_end_matches(']').split(' ').map(|ty| (role, ty)).collect();
            } else if let Some(words) = rest.strip_prefix("= ") {
                all.words.insert(first, words);
            } else {
                let (level, text) = rest.split_once(' ').unwrap();
                let binds = LEVELS.iter().position(|name| *name == level).expect(line) as u8 + 1;
                let (ours, theirs) =
                    text.split_once(" => ").map_or((text, None), |(ours, theirs)| (ours, Some(theirs)));
                for key in &section {
                    all.forms.entry(*key).or_default().push((first.parse().unwrap(), Form { binds, ours, theirs }));
                }
            }
        }
        all
    }
}

impl Generator<'_> {
    pub fn form(&mut self, role: &str, ty: Ty) -> Option<Form> {
        let name = format!("{ty:?}").to_lowercase();
        let generic = if ty == Ty::Approximate { "" } else { "any" };
        let lists = [&*name, generic].map(|name| FORMS.forms.get(&(role, name)));
        let forms: Vec<(u32, Form)> = lists.into_iter().flatten().flatten().copied().collect();
        (!forms.is_empty()).then(|| self.weighted(&forms))
    }

    /// `suffix` goes where the form has `@*`.
    pub fn fill(&mut self, form: Form, scope: &Scope, ty: Ty, depth: u8, suffix: Option<Node>) -> Node {
        let (text, choices) = self.choose_words(form.ours, ty);
        let (mut ours, mut theirs, mut children) = (String::new(), String::new(), Vec::new());
        let (mut letters, other) = (text.chars().peekable(), self.some_type(scope));
        while let Some(letter) = letters.next() {
            let Some(hole) = letters.next_if(|next| letter == '@' && (next.is_alphabetic() || *next == '*')) else {
                ours.push(letter);
                theirs.push(letter);
                continue;
            };
            let at = children.len();
            ours += &format!("@{at}");
            theirs += &if hole == 'k' { format!("cast(@{at} as integer)") } else { format!("@{at}") };
            children.push(match hole {
                '*' => suffix.clone().unwrap(),
                _ => self.hole(hole, scope, (ty, other), depth),
            });
        }
        if let Some(text) = form.theirs {
            theirs = choices.iter().zip(0..).fold(text.into(), |text, (it, at)| text.replace(&format!("{{{at}}}"), it));
        }
        // Many of PostgreSQL's functions give 32 bits.
        let theirs = if ty == Ty::Int && form.theirs.is_none() { format!("cast({theirs} as bigint)") } else { theirs };
        Node::new(Kind::Value(ty), ours, children).or_for_postgres(theirs).binding(form.binds)
    }

    fn choose_words(&mut self, mut form: &'static str, ty: Ty) -> (String, Vec<&'static str>) {
        let (mut text, mut choices) = (String::new(), Vec::new());
        while let Some((before, rest)) = form.split_once('{') {
            let (list, after) = rest.split_once('}').unwrap();
            let words = if list == "type" { ty.name() } else { FORMS.words.get(list).unwrap_or(&list) };
            let word = self.pick(&words.split(';').collect::<Vec<_>>());
            (text, form) = (text + before + word, after);
            choices.push(word);
        }
        (text + form, choices)
    }

    fn hole(&mut self, letter: char, scope: &Scope, (own, other): (Ty, Ty), depth: u8) -> Node {
        let ty = match letter {
            'b' => Ty::Bool,
            'i' => Ty::Int,
            'n' => Ty::Decimal,
            'f' => Ty::Float,
            't' => Ty::Text,
            'y' => Ty::Bytes,
            'd' => Ty::Date,
            'z' => Ty::Instant,
            'l' => Ty::Timestamp,
            'h' => Ty::Time,
            'v' => Ty::Interval,
            'p' => Ty::Span,
            'a' => Ty::Ints,
            's' => Ty::Texts,
            'm' => self.pick(&[Ty::Int, Ty::Decimal]),
            'r' => self.pick(&[Ty::Int, Ty::Decimal, Ty::Float]),
            'w' => self.pick(&[Ty::Date, Ty::Instant, Ty::Timestamp]),
            'T' => own,
            'U' => other,
            'K' => return self.value(scope, own, depth).key(),
            'V' => return self.value(scope, other, depth).key(),
            'S' => return self.value(scope, Ty::Text, depth).key(),
            'L' => return self.constant(other),
            'Q' => return self.quoted(other),
            'j' => return self.small(&["1", "2", "3", "1", "2", "5"]),
            'k' if self.chance(70) => return self.small(&["1", "2", "0", "3", "-1", "5", "-2"]),
            'k' | 'c' | 'g' | 'F' => return self.tame(letter, scope, depth),
            'o' => return self.sort_keys(scope, 0, 2, "@0, "),
            _ => panic!("no hole `@{letter}`"),
        };
        self.value(scope, ty, depth)
    }
}
