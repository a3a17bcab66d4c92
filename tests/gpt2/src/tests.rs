//! The simulator as a test double, on small random weights.

use candle_core::{Device, Tensor};
use rankwise::sim::{Sim, Verdict};
use rankwise::{Buffer, Failure};
use rankwise_candle::elements;
use rstest::rstest;

use crate::layers::Weights;
use crate::model::{Config, Model, Split};

const CONFIG: Config = Config { n_head: 4, n_layer: 3 };

fn weights() -> Weights {
    let (mut random, mut all, width) = (fastrand::Rng::with_seed(1), Weights(Default::default()), 16);
    let mut add = |name: &str, weight: &[usize]| {
        for (part, shape) in [("weight", weight), ("bias", &weight[weight.len() - 1..])] {
            let values = (0..shape.iter().product()).map(|_| random.f32() - 0.5).collect();
            all.0.insert(
                format!("transformer.{name}.{part}"),
                Tensor::from_vec(values, shape, &Device::Cpu).unwrap(),
            );
        }
    };
    add("wte", &[37, width]);
    add("wpe", &[16, width]);
    add("ln_f", &[width]);
    for layer in 0..CONFIG.n_layer {
        add(&format!("h.{layer}.ln_1"), &[width]);
        add(&format!("h.{layer}.ln_2"), &[width]);
        add(&format!("h.{layer}.attn.c_attn"), &[width, 3 * width]);
        add(&format!("h.{layer}.attn.c_proj"), &[width, width]);
        add(&format!("h.{layer}.mlp.c_fc"), &[width, 4 * width]);
        add(&format!("h.{layer}.mlp.c_proj"), &[4 * width, width]);
    }
    all
}

fn matches_the_whole(mut model: Model) -> Result<(), Failure> {
    let whole = Model::new(&weights(), CONFIG, Split::Whole)?.generate(&[3, 1, 4], 5)?;
    model.generate(&[3, 1, 4], 5)?.compare(&whole).map(drop)
}

#[rstest]
fn a_split_model_matches_the_whole(#[values(1, 2, 3, 4)] size: usize, #[values(false, true)] pipeline: bool) {
    rankwise::testing::ranks(size, |comm| {
        let split = if pipeline { Split::Pipeline(&comm) } else { Split::Tensor(&comm) };
        matches_the_whole(Model::new(&weights(), CONFIG, split)?)
    });
}

#[test]
fn a_rank_that_lacks_a_layer_is_a_mismatch() {
    let report = Sim::new(4).run(|comm| {
        let mut model = Model::new(&weights(), CONFIG, Split::Tensor(&comm))?;
        if comm.rank() == 3 {
            model.blocks.pop();
        }
        matches_the_whole(model)
    });
    let report = report.unwrap_err();
    assert_eq!(report.verdict, Verdict::Mismatch);
    let row = report.rows.iter().find(|row| row.who == "rank 3").unwrap();
    assert!(row.op == "all_gather_v" && row.site.starts_with("src/model.rs"), "{report}");
}

#[test]
fn a_shard_that_is_counted_twice_fails_the_comparison() {
    let report = Sim::new(2).run(|comm| {
        let weights = weights();
        let mut model = Model::new(&weights, CONFIG, Split::Tensor(&comm))?;
        model.blocks[0] = crate::layers::Block::new(&weights, 0, 0..2, 4)?;
        matches_the_whole(model)
    });
    assert!(report.unwrap_err().to_string().contains("the logits differ"));
}

#[test]
fn a_tensor_is_lent_where_it_is_or_refused_with_the_reason() {
    let values = vec![0f32; 6];
    let second_row = values[3..].as_ptr();
    let matrix = Tensor::from_vec(values, (2, 3), &Device::Cpu).unwrap();
    let span = elements::<f32>(&matrix.get(1).unwrap()).unwrap().lend(None).span();
    assert_eq!((span.ptr.cast_const().cast(), span.len), (second_row, 12));
    assert!(elements::<f32>(&matrix.t().unwrap()).unwrap_err().to_string().contains("not contiguous"));
    assert!(elements::<f64>(&matrix).unwrap_err().to_string().contains("holds f32, not f64"));
    let tracked = (candle_core::Var::from_tensor(&matrix).unwrap().as_tensor() * 2.0).unwrap();
    assert!(
        elements::<f32>(&tracked).unwrap_err().to_string().contains("no gradient")
            && elements::<f32>(&tracked.detach()).is_ok()
    );
}
