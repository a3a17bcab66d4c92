//! A small language model: it predicts a byte from the four before it, through one hidden layer.

pub const CONTEXT: usize = 4;
const BYTES: usize = 256;
const HIDDEN: usize = 96;

/// The weights, or their gradients, in two buckets of one size.
#[derive(Clone)]
pub struct Model {
    /// What each byte adds to the hidden layer, before a weight for its position.
    pub embedding: Vec<f32>,
    /// What each hidden unit says for each byte.
    pub readout: Vec<f32>,
}

impl Model {
    pub fn zeros() -> Model {
        Model { embedding: vec![0.0; BYTES * HIDDEN], readout: vec![0.0; BYTES * HIDDEN] }
    }

    pub fn random(seed: u64) -> Model {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bucket = || (0..BYTES * HIDDEN).map(|_| (random.f32() - 0.5) * 0.3).collect();
        Model { embedding: bucket(), readout: bucket() }
    }

    pub fn weights(&self) -> impl Iterator<Item = &f32> {
        self.embedding.iter().chain(&self.readout)
    }

    /// The mean loss over `windows`, each a context and the byte after it, and its gradient.
    pub fn gradient(&self, windows: &[&[u8]]) -> (f32, Model) {
        let (mut loss, mut gradient, share) = (0.0, Model::zeros(), 1.0 / windows.len() as f32);
        // A byte's position shows in which part of its embedding meets which hidden unit.
        let weight_of = |window: &[u8], unit: usize, position: usize| {
            usize::from(window[position]) * HIDDEN + (unit + position * HIDDEN / CONTEXT) % HIDDEN
        };
        for window in windows {
            let input = |unit| {
                (0..CONTEXT).map(|position| self.embedding[weight_of(window, unit, position)]).sum::<f32>()
            };
            let hidden: Vec<f32> = (0..HIDDEN).map(|unit| input(unit).tanh()).collect();
            let mut scores = [0.0f32; BYTES];
            for (row, value) in self.readout.chunks(BYTES).zip(&hidden) {
                scores.iter_mut().zip(row).for_each(|(score, weight)| *score += weight * value);
            }
            let highest = scores.into_iter().fold(f32::MIN, f32::max);
            let odds = scores.map(|score| (score - highest).exp());
            let (total, next) = (odds.iter().sum::<f32>(), usize::from(window[CONTEXT]));
            loss -= (odds[next] / total).ln() * share;

            let mut errors = odds.map(|odds| odds / total * share);
            errors[next] -= share;
            for (unit, (row, changes)) in
                self.readout.chunks(BYTES).zip(gradient.readout.chunks_mut(BYTES)).enumerate()
            {
                changes.iter_mut().zip(errors).for_each(|(change, error)| *change += error * hidden[unit]);
                let back = row.iter().zip(errors).map(|(weight, error)| weight * error).sum::<f32>()
                    * (1.0 - hidden[unit].powi(2));
                (0..CONTEXT)
                    .for_each(|position| gradient.embedding[weight_of(window, unit, position)] += back);
            }
        }
        (loss, gradient)
    }

    pub fn descend(&mut self, gradient: &Model, rate: f32) {
        self.embedding
            .iter_mut()
            .zip(&gradient.embedding)
            .for_each(|(weight, slope)| *weight -= 4.0 * rate * slope);
        self.readout.iter_mut().zip(&gradient.readout).for_each(|(weight, slope)| *weight -= rate * slope);
    }
}
