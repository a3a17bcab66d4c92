//! A signature in 16 bytes, for ranks to compare as they communicate.

use crate::{Error, Op, Result, Signature};

/// A digest of a call. Merge the stamps of all its parties, in any order, and ask [`Stamp::agreed`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// What must be equal. Zero once two stamps have differed.
    shape: u64,
    /// Zero for no label.
    label: u32,
    /// What this rank sends less what it receives, hashed by pair: the members' balances add up to zero.
    balance: u32,
}

#[inline]
fn mix(state: u64, word: u64) -> u64 {
    let wide = u128::from(state ^ word ^ 0x2d35_8dcc_aa6c_78a5) * 0x9e37_79b9_7f4a_7c15;
    wide as u64 ^ (wide >> 64) as u64
}

/// It is never 0.
pub(crate) fn hash_label(label: &str) -> u32 {
    (label.bytes().map(u64::from).fold(1, mix) as u32).max(1)
}

impl Stamp {
    /// The stamp of `rank`'s call. A send and its receive have the same one.
    #[inline]
    pub fn of(call: &Signature, rank: usize) -> Stamp {
        let op = if call.op == Op::Recv { Op::Send } else { call.op };
        let kind = op as u64 | (call.dtype as u64) << 8 | (call.reduce as u64) << 16;
        let kind = kind | u64::from(call.two_way) << 24 | u64::from(call.group) << 32;
        let place = (call.root as u64) << 32 | u64::from(call.refused);
        let mut stamp =
            Stamp { shape: mix(mix(mix(0, kind), place), call.count as u64), label: 0, balance: 0 };
        if call.label.is_some() || call.counts.is_some() {
            stamp.add_rare_parts(call, rank);
        }
        stamp.shape |= 1;
        stamp
    }

    fn add_rare_parts(&mut self, call: &Signature, rank: usize) {
        self.label = call.label.as_deref().map_or(0, hash_label);
        let Some(counts) = &call.counts else { return };
        if call.op == Op::AllGatherV {
            self.shape = counts.recv.iter().fold(self.shape, |shape, &count| mix(shape, count as u64));
            return;
        }
        let pair =
            |from: usize, to: usize, count: usize| mix(mix(mix(0, from as u64), to as u64), count as u64);
        for (peer, (&send, &recv)) in counts.send.iter().zip(&counts.recv).enumerate() {
            let difference = pair(rank, peer, send).wrapping_sub(pair(peer, rank, recv));
            self.balance = self.balance.wrapping_add(difference as u32);
        }
    }

    /// Takes in the stamp of a party, or the merged stamps of parties, not yet counted.
    #[inline]
    pub fn merge(&mut self, other: Stamp) {
        let labels_differ = self.label != other.label && self.label != 0 && other.label != 0;
        if self.shape != other.shape || labels_differ {
            self.shape = 0;
        }
        self.label = self.label.max(other.label);
        self.balance = self.balance.wrapping_add(other.balance);
    }

    /// Whether the calls whose stamps were merged agree.
    #[inline]
    pub fn agreed(self) -> bool {
        self.shape != 0 && self.balance == 0
    }

    /// Fails with a mismatch of `call` unless the calls whose stamps were merged agree.
    #[inline]
    pub fn verdict(self, call: &Signature) -> Result<()> {
        if self.agreed() {
            return Ok(());
        }
        let hint = "run the program in the simulator to see every rank's call";
        Err(Error::Mismatch(format!("ranks disagree on a call\n  this rank  {call}\nhint: {hint}")))
    }

    /// The stamp as it is sent.
    #[inline]
    pub fn to_words(self) -> [u64; 2] {
        [self.shape, u64::from(self.label) << 32 | u64::from(self.balance)]
    }

    /// The stamp as it was received.
    #[inline]
    pub fn from_words([shape, rest]: [u64; 2]) -> Stamp {
        Stamp { shape, label: (rest >> 32) as u32, balance: rest as u32 }
    }
}
