//! Fits a line by gradient descent, data-parallel, through the loss of a rank.
//!
//! `cargo run --example survive` has the simulator kill one of four ranks. Under
//! `rankwise run -n 4 --keep-going`, one of the processes aborts.

use rankwise::sim::{Fault, Sim};
use rankwise::{Comm, Error, Failure, ReduceOp};

const STEPS: f64 = 200.0;

/// The step, the slope and the intercept.
type State = [f64; 3];

fn step(comm: &Comm, [step, slope, intercept]: State) -> rankwise::Result<State> {
    let mut gradient = [0.0; 2];
    // The data is dealt out anew among whoever is left.
    for x in (comm.rank()..60).step_by(comm.size()).map(|index| index as f64 / 30.0 - 1.0) {
        let error = slope * x + intercept - (3.0 * x + 1.0);
        gradient = [gradient[0] + error * x / 60.0, gradient[1] + error / 60.0];
    }
    comm.all_reduce_in_place(&mut gradient, ReduceOp::Sum)?;
    Ok([step + 1.0, slope - 0.5 * gradient[0], intercept - 0.5 * gradient[1]])
}

fn train(mut comm: Comm, before_step: impl Fn(&Comm, f64)) -> Result<(), Failure> {
    let (mut state, mut has_shrunk) = ([0.0; 3], false);
    while state[0] < STEPS || has_shrunk {
        before_step(&comm, state[0]);
        // A survivor may have completed one step more than another, so all take the first one's state.
        let outcome = if has_shrunk {
            comm.broadcast(&mut state, 0)
        } else {
            step(&comm, state).map(|next| state = next)
        };
        has_shrunk = false;
        match outcome {
            Err(Error::Failed { rank, .. }) => {
                (comm, has_shrunk) = (comm.shrink()?, true);
                println!(
                    "rank {} has lost rank {rank} at step {}, and goes on with {:?}",
                    comm.world_rank(),
                    state[0],
                    comm.members()
                );
            }
            other => other?,
        }
    }
    assert!((state[1] - 3.0).abs() + (state[2] - 1.0).abs() < 1e-6, "the fit is {state:?}");
    println!("rank {} has y = {:.4} x + {:.4}", comm.world_rank(), state[1], state[2]);
    Ok(comm.close()?)
}

fn main() -> Result<(), Failure> {
    let comm = rankwise::init()?;
    if comm.size() > 1 {
        return train(comm, |comm, step| {
            if comm.world_rank() == 0 && step == 50.0 {
                std::process::abort()
            }
        });
    }
    let outcome = Sim::new(4).inject(0, 50, Fault::Kill).record(|comm| train(comm, |_, _| {}));
    outcome.results.into_iter().skip(1).collect()
}
