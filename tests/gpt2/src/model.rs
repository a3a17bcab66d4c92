//! A rank's part of the model.

use std::ops::Range;

use candle_core::{Device, Tensor};
use rankwise::{Comm, Failure, ReduceOp};
use rankwise_candle::{elements, filled};

use crate::layers::{Affine, Block, Weights};

#[derive(Clone, Copy, serde::Deserialize)]
pub struct Config {
    pub n_head: usize,
    pub n_layer: usize,
}

#[derive(Clone, Copy)]
pub enum Split<'a> {
    /// The whole model, with no calls.
    Whole,
    /// Each rank has some heads and hidden units of every layer.
    Tensor(&'a Comm),
    /// Each rank has some layers.
    Pipeline(&'a Comm),
}

pub struct Model<'a> {
    split: Split<'a>,
    tokens: Tensor,
    positions: Tensor,
    pub blocks: Vec<Block>,
    norm: Affine,
    seen: usize,
}

fn share(count: usize, rank: usize, size: usize) -> Range<usize> {
    count * rank / size..count * (rank + 1) / size
}

impl<'a> Model<'a> {
    pub fn new(weights: &Weights, config: Config, split: Split<'a>) -> Result<Self, Failure> {
        let own = |count, comm: &Comm| share(count, comm.rank(), comm.size());
        let (heads, layers) = match split {
            Split::Whole => (0..config.n_head, 0..config.n_layer),
            Split::Tensor(comm) if comm.size() > config.n_head => Err("there are more ranks than heads")?,
            Split::Tensor(comm) => (own(config.n_head, comm), 0..config.n_layer),
            Split::Pipeline(comm) => (0..config.n_head, own(config.n_layer, comm)),
        };
        let tokens = weights.get("wte.weight")?;
        let head_width = tokens.dim(1)? / config.n_head;
        let blocks = layers.map(|layer| Block::new(weights, layer, heads.clone(), head_width));
        Ok(Self {
            split,
            tokens,
            positions: weights.get("wpe.weight")?,
            blocks: blocks.collect::<Result<_, _>>()?,
            norm: weights.affine("ln_f")?,
            seen: 0,
        })
    }

    fn run_blocks(&mut self, mut x: Tensor) -> Result<Tensor, Failure> {
        let sum = |part: Tensor| match self.split {
            Split::Tensor(comm) => {
                filled(part.shape(), |sum| comm.all_reduce(&elements::<f32>(&part)?, sum, ReduceOp::Sum))
            }
            _ => Ok(part),
        };
        for block in &mut self.blocks {
            x = (&x + sum(block.attend(&x)?)?.broadcast_add(&block.attention_out.bias)?)?;
            x = (&x + sum(block.feed_forward(&x)?)?.broadcast_add(&block.down.bias)?)?;
        }
        Ok(x)
    }

    /// Takes more tokens, and gives every rank the logits of the next.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Tensor, Failure> {
        let embedded = self.tokens.embedding(&Tensor::new(tokens, &Device::Cpu)?)?;
        let mut x = (embedded + self.positions.narrow(0, self.seen, tokens.len())?)?;
        self.seen += tokens.len();
        if let Split::Pipeline(comm) = self.split
            && comm.rank() > 0
        {
            x = filled::<f32>(x.shape(), |x| comm.recv(x, comm.rank() - 1))?;
        }
        x = self.run_blocks(x)?;

        let (vocabulary, last) =
            (self.tokens.dim(0)?, self.norm.normalize(&x.narrow(0, tokens.len() - 1, 1)?)?);
        let score = |words: Range<usize>| match words.len() {
            0 => Tensor::new(&[0f32; 0], &Device::Cpu),
            count => self.tokens.narrow(0, words.start, count)?.matmul(&last.t()?)?.flatten_all(),
        };
        let (comm, words): (_, Vec<_>) = match self.split {
            Split::Whole => return Ok(score(0..vocabulary)?),
            Split::Tensor(comm) => {
                (comm, (0..comm.size()).map(|rank| share(vocabulary, rank, comm.size())).collect())
            }
            Split::Pipeline(comm) => {
                let (next, size) = (comm.rank() + 1, comm.size());
                if next < size {
                    comm.send(&elements::<f32>(&x)?, next)?;
                }
                (comm, (1..=size).map(|stage| 0..if stage == size { vocabulary } else { 0 }).collect())
            }
        };
        let (own, counts) =
            (score(words[comm.rank()].clone())?, Vec::from_iter(words.iter().map(Range::len)));
        Ok(filled(vocabulary, |all| comm.all_gather_v(&elements::<f32>(&own)?, all, &counts))?)
    }

    /// The likeliest next token, `count` times, each with the logits that chose it.
    pub fn generate(&mut self, prompt: &[u32], count: usize) -> Result<Generated, Failure> {
        let (mut tokens, mut logits) = (prompt.to_vec(), Vec::new());
        for _ in 0..count {
            let next = self.logits(&tokens[self.seen..])?;
            tokens.push(next.argmax(0)?.to_scalar()?);
            logits.push(next);
        }
        Ok(Generated { tokens, logits: Tensor::stack(&logits, 0)? })
    }
}

pub struct Generated {
    pub tokens: Vec<u32>,
    logits: Tensor,
}

impl Generated {
    /// The largest difference between the logits; an error if it is more than rounding, or the tokens differ.
    pub fn compare(&self, other: &Self) -> Result<f32, Failure> {
        let gap: f32 = (&self.logits - &other.logits)?.abs()?.max_all()?.to_scalar()?;
        if gap < 2e-3 && self.tokens == other.tokens {
            Ok(gap)
        } else {
            Err(format!("the logits differ by {gap}"))?
        }
    }
}
