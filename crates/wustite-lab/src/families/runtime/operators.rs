//! What must hold for every operator, on a small call of each.

use std::hint::black_box;
use std::time::Duration;

use wustite::gemm::{GemmSpec, Provider, Weights};
use wustite::graph::{Folding, GraphRegistry};
use wustite::{
    Activation, AppendSpec, ArgmaxSpec, Attention, AttentionAlgorithm, AttentionSpec, AttentionState, Batch, DType,
    EmbeddingSpec, GatedActivationSpec, KernelSet, KvCache, RmsNormSpec, RopeSpec, Rotation, SamplerSpec, Sampling,
    Scope, StateMergeSpec, Tensor, View, bf16,
};

use super::foreign::{Foreign, Kernel};
use crate::harness::{Lab, Result, ensure};

const DTYPE: DType = DType::BF16;
const INPUT_BYTES: usize = 32 << 10;
const INTEGER_BYTES: usize = 1 << 10;
const OUTPUT_BYTES: usize = 1 << 10;

/// Everything that a call reads, weights and metadata too, in one buffer that a kernel can replace.
#[derive(Clone, Copy)]
struct Inputs<'a>(View<'a>);

impl<'a> Inputs<'a> {
    /// Normal values, and then the integers from `version` up.
    fn bytes(lab: &mut Lab, version: i32) -> Result<Tensor> {
        let floats: Vec<_> =
            lab.rng.normals((INPUT_BYTES - INTEGER_BYTES) / 2, 1.0).into_iter().map(bf16::from_f32).collect();
        let integers: Vec<i32> = (version..).take(INTEGER_BYTES / 4).collect();
        lab.vector::<u8>(&[bytemuck::cast_slice(&floats), bytemuck::cast_slice(&integers)].concat())
    }

    fn floats(self, start: usize, shape: &[usize]) -> wustite::Result<View<'a>> {
        part(self.0, 2 * start, DTYPE, shape)
    }

    fn integers(self, start: usize, count: usize) -> wustite::Result<View<'a>> {
        part(self.0, INPUT_BYTES - INTEGER_BYTES + 4 * start, DType::I32, &[count])
    }
}

fn part<'a>(bytes: View<'a>, start: usize, dtype: DType, shape: &[usize]) -> wustite::Result<View<'a>> {
    bytes.narrow(0, start..start + shape.iter().product::<usize>() * dtype.size())?.reinterpret(dtype)?.reshape(shape)
}

/// One call. It calls its last argument just before the kernels that must wait for new inputs.
type Call<'a> = dyn FnMut(&mut Scope<'_>, Inputs<'_>, View<'_>, &dyn Fn()) -> wustite::Result<()> + 'a;

fn calls(lab: &mut Lab) -> Result<Vec<(&'static str, Box<Call<'static>>)>> {
    let device = &lab.device;
    let norm = RmsNormSpec::new(DTYPE, 128).plan(device)?;
    let activation = GatedActivationSpec::new(DTYPE, Activation::Silu).plan(device)?;
    let embedding = EmbeddingSpec::new(DTYPE, 128).plan(device)?;
    let mut argmax = ArgmaxSpec::new(DTYPE, 2048).capacity(2).plan(device)?;
    let (mut sampler, seeds) = (SamplerSpec::new(DTYPE, 2048).capacity(2).plan(device)?, lab.vector(&[1u64, 2])?);
    let (rope, fused_rope) = (RopeSpec::new(DTYPE, 64).plan(device)?, RopeSpec::new(DTYPE, 64).plan(device)?);
    let mut append = AppendSpec::new(DTYPE, 1, 64).page_size(4).capacity(2).plan(device)?;
    let gemm = GemmSpec::new(DTYPE, 2, 64, 128).rms_norm(1e-6).bias(true).provider(Provider::Native).plan(device)?;
    let attention =
        |algorithm| AttentionSpec::new(DTYPE, 2, 1, 64).capacity(1, 2, 2).algorithm(algorithm).plan(device).map(attend);
    let hopper = device.info().kernel_set == Some(KernelSet::Hopper);
    let warpgroups = if hopper { AttentionAlgorithm::Warpgroups } else { AttentionAlgorithm::Warps };
    let merge = StateMergeSpec::new(DTYPE, 64).plan(device)?;
    let counts = lab.vector(&[1])?;

    let calls: [(&str, Box<Call<'static>>); _] = [
        (
            "norm",
            Box::new(move |s, inputs, out, produce| {
                produce();
                norm.run(s, inputs.floats(0, &[2, 128])?, inputs.floats(256, &[128])?, part(out, 0, DTYPE, &[2, 128])?)
            }),
        ),
        (
            "activation",
            Box::new(move |s, inputs, out, produce| {
                produce();
                let shape = [2, 128];
                activation.run(s, inputs.floats(0, &shape)?, inputs.floats(256, &shape)?, part(out, 0, DTYPE, &shape)?)
            }),
        ),
        (
            "embedding",
            Box::new(move |s, inputs, out, produce| {
                produce();
                embedding.run(s, inputs.integers(0, 2)?, inputs.floats(0, &[4, 128])?, part(out, 0, DTYPE, &[2, 128])?)
            }),
        ),
        (
            "argmax",
            Box::new(move |s, inputs, out, produce| {
                produce();
                argmax.run(s, inputs.floats(0, &[2, 2048])?, part(out, 0, DType::I32, &[2])?)
            }),
        ),
        (
            "sampler",
            Box::new(move |s, inputs, out, produce| {
                produce();
                let (logits, tokens) = (inputs.floats(0, &[2, 2048])?, part(out, 0, DType::I32, &[2])?);
                let sampling = Sampling::new(logits, seeds.view(), inputs.integers(0, 2)?, tokens);
                sampler.run(s, sampling.top_k(inputs.integers(20, 2)?))
            }),
        ),
        (
            "rope",
            Box::new(move |s, inputs, out, produce| {
                produce();
                rope.run(s, inputs.integers(0, 2)?, inputs.floats(0, &[2, 1, 64])?, inputs.floats(128, &[2, 1, 64])?)?;
                s.copy(inputs.floats(0, &[256])?, part(out, 0, DTYPE, &[256])?)
            }),
        ),
        (
            "gemm",
            Box::new(move |s, inputs, out, produce| {
                produce();
                let weights = Weights::new(inputs.floats(1024, &[64, 128])?).bias(inputs.floats(256, &[64])?);
                let weights = weights.norm(inputs.floats(512, &[128])?);
                gemm.run(s, inputs.floats(0, &[2, 128])?, weights, part(out, 0, DTYPE, &[2, 64])?)
            }),
        ),
        (
            "append",
            Box::new(move |s, inputs, out, produce| {
                produce();
                append.update(s, inputs.integers(0, 2)?, counts.view())?;
                let cache =
                    KvCache::paged(part(out, 0, DTYPE, &[1, 4, 1, 64])?, part(out, 512, DTYPE, &[1, 4, 1, 64])?)?;
                let [q, k, v] = [0, 128, 256].map(|start| inputs.floats(start, &[2, 1, 64]));
                let rotation = Rotation::new(&fused_rope, inputs.integers(2, 2)?);
                let rotation = rotation.norms(inputs.floats(384, &[64])?, inputs.floats(448, &[64])?, 1e-6);
                append.run_with_rope(s, rotation, q?, k?, v?, &cache)
            }),
        ),
        ("attention on warps", attention(AttentionAlgorithm::Warps)?),
        ("attention on warpgroups", attention(warpgroups)?),
        (
            "merge",
            Box::new(move |s, inputs, out, produce| {
                produce();
                // Two BF16 values read as one F32 are an ordinary number too.
                let state = |bytes, start| -> wustite::Result<_> {
                    let lse = part(bytes, start + 256, DType::F32, &[2, 1])?;
                    Ok(AttentionState::new(part(bytes, start, DTYPE, &[2, 1, 64])?, lse))
                };
                merge.run(s, state(inputs.0, 0)?, state(inputs.0, 512)?, state(out, 0)?)
            }),
        ),
    ];
    Ok(calls.into())
}

/// The update must wait for its metadata, and then the run for its queries and its cache.
fn attend(mut attention: Attention) -> Box<Call<'static>> {
    Box::new(move |s, inputs, out, produce| {
        produce();
        let (table, lengths) = (inputs.integers(0, 2)?.reshape(&[1, 2])?, inputs.integers(20, 1)?);
        attention.update(s, Batch::block_table(inputs.integers(0, 2)?, table, lengths, 3))?;
        produce();
        let cache = KvCache::paged(inputs.floats(1024, &[3, 16, 1, 64])?, inputs.floats(5120, &[3, 16, 1, 64])?)?;
        attention.run(s, inputs.floats(0, &[2, 2, 64])?, &cache, part(out, 0, DTYPE, &[2, 2, 64])?)
    })
}

/// Captures of the same call are equal to the byte, whatever lay on the stack: no parameter struct has padding.
pub fn identical_captures(lab: &mut Lab) -> Result<()> {
    #[inline(never)]
    fn soil_stack(byte: u8) {
        black_box(&mut [byte; 64 << 10]);
    }
    let (mut inputs, mut out) = (Inputs::bytes(lab, 0)?, lab.vector(&[0u8; OUTPUT_BYTES])?);
    for (name, mut call) in calls(lab)? {
        lab.case(name, |lab| {
            let registry = GraphRegistry::new(&lab.device, Folding::Exact);
            let graphs = [0x11, 0xee, 0x5a].map(|byte| {
                registry.capture(&mut lab.stream, name, |s| {
                    soil_stack(byte);
                    call(s, Inputs(inputs.view_mut()), out.view_mut(), &|| ())
                })
            });
            let _graphs = graphs.into_iter().collect::<wustite::Result<Vec<_>>>()?;
            ensure!(registry.stats().identical == 2, "{:?}", registry.stats());
            Ok(())
        })?;
    }
    Ok(())
}

/// In each round, another library's kernel lets ours start at once, and only later replaces all of its inputs.
pub fn early_producer(lab: &mut Lab) -> Result<()> {
    const ROUNDS: usize = 10_000;
    // SAFETY: the lab's stream outlives it.
    let foreign = unsafe { Foreign::on(&lab.device, lab.stream.as_raw())? };
    let versions = [Inputs::bytes(lab, 0)?, Inputs::bytes(lab, 1)?];
    let mut inputs = Inputs::bytes(lab, 0)?;
    let mut outputs = Tensor::zeros(&lab.device, DType::U8, &[ROUNDS, OUTPUT_BYTES])?;
    let mut stale_rounds = |lab: &mut Lab, call: &mut Call<'_>| {
        let (inputs, rows) = (inputs.view_mut(), outputs.view_mut());
        lab.stream.scope(|s| {
            s.fill_bytes(rows, 0)?;
            (0..ROUNDS).try_for_each(|round| {
                let (version, out) = (versions[round % 2].view(), rows.select(0, round)?);
                // The first two rounds are the reference: a copy lets nothing start early.
                if round < 2 {
                    s.copy(version, inputs)?;
                    return call(s, Inputs(inputs), out, &|| ());
                }
                let producer =
                    Kernel::late_copy(inputs.address(), version.address(), INPUT_BYTES, Duration::from_micros(12));
                // SAFETY: this scope holds both buffers, and the kernel runs on its stream.
                let produce = || unsafe { foreign.launch(producer) }.expect("the producer launches");
                call(s, Inputs(inputs), out, &produce)
            })
        })?;
        let bytes = outputs.to_vec::<u8>()?;
        let rounds: Vec<_> = bytes.chunks(OUTPUT_BYTES).collect();
        ensure!(rounds[0] != rounds[1], "the two versions of the inputs give the same output");
        Ok((0..ROUNDS).filter(|&round| rounds[round] != rounds[round % 2]).count())
    };
    let careless = stale_rounds(lab, &mut |_, inputs, out, produce| {
        produce();
        let consumer = Kernel::late_copy(out.address(), inputs.0.address(), OUTPUT_BYTES, Duration::ZERO).early();
        // SAFETY: as above. It races with the producer on purpose, and only copies what it reads.
        unsafe { foreign.launch(consumer) }.expect("the consumer launches");
        Ok(())
    })?;
    ensure!(
        careless > ROUNDS / 10,
        "a consumer that does not wait was stale only {careless} times, so this shows nothing"
    );
    for (name, mut call) in calls(lab)? {
        lab.case(name, |lab| {
            let stale = stale_rounds(lab, &mut *call)?;
            lab.check("stale rounds", stale as f64, 0.0)
        })?;
    }
    Ok(())
}
