//! GPT-2's layers, each holding some of the heads and some of the hidden units.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{D, Device, Result, Tensor};

/// By the names in the published model.
pub struct Weights(pub HashMap<String, Tensor>);

impl Weights {
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let found = self.0.get(&format!("transformer.{name}")).cloned();
        found.ok_or_else(|| candle_core::Error::CannotFindTensor { path: name.into() })
    }

    pub fn affine(&self, name: &str) -> Result<Affine> {
        Ok(Affine { weight: self.get(&format!("{name}.weight"))?, bias: self.get(&format!("{name}.bias"))? })
    }
}

pub struct Affine {
    pub weight: Tensor,
    pub bias: Tensor,
}

impl Affine {
    fn columns(&self, range: Range<usize>) -> Result<Self> {
        let (start, len) = (range.start, range.len());
        Ok(Self {
            weight: self.weight.narrow(1, start, len)?.contiguous()?,
            bias: self.bias.narrow(0, start, len)?,
        })
    }

    /// The bias stays whole: it is added once, after the ranks' products are summed.
    fn rows(self, range: Range<usize>) -> Result<Self> {
        Ok(Self { weight: self.weight.narrow(0, range.start, range.len())?, ..self })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.weight)?.broadcast_add(&self.bias)
    }

    pub fn normalize(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let x = x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?)?;
        x.broadcast_mul(&self.weight)?.broadcast_add(&self.bias)
    }
}

pub struct Block {
    head_width: usize,
    norms: [Affine; 2],
    /// Of queries, keys and values.
    projections: [Affine; 3],
    pub attention_out: Affine,
    up: Affine,
    pub down: Affine,
    /// The keys and values of the tokens so far.
    past: Option<(Tensor, Tensor)>,
}

impl Block {
    pub fn new(weights: &Weights, layer: usize, heads: Range<usize>, head_width: usize) -> Result<Self> {
        let affine = |name| weights.affine(&format!("h.{layer}.{name}"));
        let (own, attention) = (heads.start * head_width..heads.end * head_width, affine("attn.c_attn")?);
        let width = attention.weight.dim(0)?;
        let projection = |index| attention.columns(index * width + own.start..index * width + own.end);
        let hidden = 4 * own.start..4 * own.end;
        Ok(Self {
            head_width,
            norms: [affine("ln_1")?, affine("ln_2")?],
            projections: [projection(0)?, projection(1)?, projection(2)?],
            attention_out: affine("attn.c_proj")?.rows(own)?,
            up: affine("mlp.c_fc")?.columns(hidden.clone())?,
            down: affine("mlp.c_proj")?.rows(hidden)?,
            past: None,
        })
    }

    /// What these heads add to `x`, without the bias.
    pub fn attend(&mut self, x: &Tensor) -> Result<Tensor> {
        let (x, new) = (self.norms[0].normalize(x)?, x.dim(0)?);
        let project = |index: usize| {
            self.projections[index]
                .apply(&x)?
                .reshape((new, (), self.head_width))?
                .transpose(0, 1)?
                .contiguous()
        };
        let (queries, mut keys, mut values) = (project(0)?, project(1)?, project(2)?);
        if let Some(past) = &self.past {
            (keys, values) = (Tensor::cat(&[&past.0, &keys], 1)?, Tensor::cat(&[&past.1, &values], 1)?);
        }
        let all = keys.dim(1)?;
        let hide = |cell| if cell % all > all - new + cell / all { f32::NEG_INFINITY } else { 0.0 };
        let future = Tensor::from_iter((0..new * all).map(hide), &Device::Cpu)?.reshape((new, all))?;
        let scores =
            (queries.matmul(&keys.t()?)? / (self.head_width as f64).sqrt())?.broadcast_add(&future)?;
        let shares = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let mixed = shares.broadcast_div(&shares.sum_keepdim(D::Minus1)?)?.matmul(&values)?;
        self.past = Some((keys, values));
        mixed.transpose(0, 1)?.reshape((new, ()))?.matmul(&self.attention_out.weight)
    }

    /// What these hidden units add to `x`, without the bias.
    pub fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        self.up.apply(&self.norms[1].normalize(x)?)?.gelu()?.matmul(&self.down.weight)
    }
}
