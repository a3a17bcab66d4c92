//! The fields of a line. Each is parsed only if the line's kind has it, since others are to be ignored.

use std::borrow::Cow;
use std::sync::Arc;

use rankwise_core::{Counts, Op, Signature, Site, printable};
use rustc_hash::FxHashSet;
use serde::Deserialize;
use serde_json::value::RawValue;

type Field<'a> = Option<&'a RawValue>;

macro_rules! fields {
    ($($name:ident)*) => {
        #[derive(Deserialize)]
        #[serde(expecting = "a JSON object")]
        pub(super) struct Fields<'a> {$(
            #[serde(borrow, default)]
            pub(super) $name: Field<'a>,
        )*}
    };
}

fields!(rankwise_trace size comm members rank op mark dtype count counts send_counts recv_counts reduce root peer label site refused in_group calls);

/// The value of the field `name`, which must be there.
pub(super) fn get<'a, T: Deserialize<'a>>(name: &str, field: Field<'a>) -> Result<T, String> {
    let text = field.ok_or_else(|| format!("the field \"{name}\" is missing"))?.get();
    serde_json::from_str(text).map_err(|error| {
        let error = error.to_string();
        let cause = error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause);
        format!("\"{name}\" is {}: {}", printable(text), printable(&cause.replace("variant", name)))
    })
}

/// Text that is borrowed where it has no escapes.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

/// A rank as it is written. One that is negative or huge is out of range like any other.
pub(super) fn to_rank(written: i128) -> usize {
    written.clamp(isize::MIN as i128, isize::MAX as i128) as isize as usize
}

/// One copy of each site and label.
#[derive(Default)]
pub(super) struct Texts(FxHashSet<Arc<str>>);

impl Texts {
    fn get(&mut self, name: &str, field: Field<'_>) -> Result<Option<Arc<str>>, String> {
        if field.is_none() {
            return Ok(None);
        }
        let Text(text) = get(name, field)?;
        if !self.0.contains(&*text) {
            self.0.insert((*text).into());
        }
        Ok(self.0.get(&*text).cloned())
    }
}

impl Fields<'_> {
    /// Adds the line's call, or its group's calls, to `calls`.
    pub(super) fn calls(&self, texts: &mut Texts, calls: &mut Vec<Signature>) -> Result<(), String> {
        let is_group = |fields: &Fields<'_>| get("op", fields.op).map(|Text(op)| op == "group");
        if !is_group(self)? {
            calls.push(self.call(texts, None)?);
            return Ok(());
        }
        let site = texts.get("site", self.site)?;
        for member in get::<Vec<&RawValue>>("calls", self.calls)? {
            if !member.get().starts_with('{') {
                return Err("an entry of \"calls\" is no JSON object".into());
            }
            let member: Fields<'_> = get("calls", Some(member))?;
            if is_group(&member)? {
                return Err("a group is inside a group".into());
            }
            calls.push(member.call(texts, site.clone())?);
        }
        Ok(())
    }

    fn call(&self, texts: &mut Texts, group_site: Option<Arc<str>>) -> Result<Signature, String> {
        let op: Op = get("op", self.op)?;
        let mut call = Signature::new(op);
        call.site = texts.get("site", self.site)?.or(group_site).map_or(Site::Unknown, Site::Text);
        call.label = texts.get("label", self.label)?;
        if op.has_data() {
            call.dtype = get("dtype", self.dtype)?;
        }
        match op {
            Op::AllToAllV => {
                let (send, recv) =
                    (get("send_counts", self.send_counts)?, get("recv_counts", self.recv_counts)?);
                call.counts = Some(Arc::new(Counts { send, recv }));
            }
            Op::AllGatherV => {
                call.counts = Some(Arc::new(Counts { send: Vec::new(), recv: get("counts", self.counts)? }))
            }
            _ if op.has_data() => call.count = get("count", self.count)?,
            _ => {}
        }
        if op.reduces() {
            call.reduce = get("reduce", self.reduce)?;
        }
        if op.has_root() {
            call.root = to_rank(get("root", self.root)?);
        }
        if op.is_transfer() {
            call.peer = to_rank(get("peer", self.peer)?);
        } else {
            call.refused = self.refused.map_or(Ok(0), |_| get("refused", self.refused))?;
            call.group = self.in_group.map_or(Ok(1), |_| get("in_group", self.in_group))?;
        }
        Ok(call)
    }
}
