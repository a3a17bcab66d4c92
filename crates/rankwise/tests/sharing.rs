//! Every cell of the table of what can be mapped, and the table in the manual.

use rankwise::exchange::{Exchange, Frame};
use rankwise::extend::{Access, MemoryKind};
use rankwise::sim::{Placement, Sim};
use rankwise::{Backend, Comm, Distance, Mover};
use rstest::rstest;

fn frame_in(comm: &Comm, kind: MemoryKind) -> rankwise::Result<Frame> {
    Ok(match kind {
        MemoryKind::Pinned => Frame::new(comm.alloc_pinned::<u8>(9)?),
        MemoryKind::Shared => Frame::new(comm.alloc::<u8>(9)?),
        MemoryKind::Device => Frame::new(comm.alloc_shareable::<u8>(9)?),
        MemoryKind::Managed => Frame::new(comm.alloc_managed::<u8>(9)?),
        _ => Frame::new(vec![0u8; 9]),
    })
}

/// Whether a CPU, and then a GPU, can map it from the same process, the same host and another host.
#[rstest]
#[case(MemoryKind::Host, "y-- ---")]
#[case(MemoryKind::Pinned, "y-- y--")]
#[case(MemoryKind::Shared, "yy- ---")]
#[case(MemoryKind::Device, "--- yy-")]
#[case(MemoryKind::Managed, "y-- y--")]
fn a_mapping_has_the_owners_address_or_is_refused_on_both_ranks(
    #[case] kind: MemoryKind,
    #[case] expected: &str,
) {
    let cell = |reader, (host, process): (usize, usize)| {
        let sim = Sim::new(2).layout(|rank| Placement {
            host: host * rank,
            process: process * rank,
            device: process * rank,
        });
        let address = |comm: Comm| match comm.rank() {
            0 => Ok(comm
                .share(frame_in(&comm, kind)?, 1)
                .and_then(|shared| shared.reclaim())
                .map(|frame| frame.span().ptr.addr())),
            _ => Ok(comm.map_shared(0, reader).map(|mapping| mapping.span().ptr.addr())),
        };
        let [owner, peer] = &sim.run(address).unwrap()[..] else { unreachable!() };
        assert!(
            owner == peer && owner.as_ref().err().is_none_or(|error| error.to_string().contains("hint")),
            "{owner:?}, {peer:?}"
        );
        if owner.is_ok() { 'y' } else { '-' }
    };
    let row = |reader| [(0, 0), (0, 1), (1, 0)].map(|place| cell(reader, place)).iter().collect::<String>();
    assert_eq!(format!("{} {}", row(Mover::Cpu), row(Mover::Gpu)), expected);
}

#[rstest]
fn all_kinds_are_transferred_anywhere_but_device_memory_by_a_cpu(
    #[values(Backend::Gloo, Backend::Nccl)] backend: Backend,
    #[values(0, 1)] host: usize,
) {
    let home = Sim::new(1).comms().remove(0);
    for &kind in MemoryKind::ALL {
        let (frame, sim) = (
            frame_in(&home, kind).unwrap(),
            Sim::new(2).imitate(backend).layout(|rank| Placement {
                host: host * rank,
                process: rank,
                device: rank,
            }),
        );
        let sent = sim.run(|comm| {
            Ok(if comm.rank() == 0 { comm.send(&frame, 1) } else { comm.recv(&mut [0u8; 9], 0) }?)
        });
        assert_eq!(sent.is_err(), (kind, backend) == (MemoryKind::Device, Backend::Gloo), "{kind}: {sent:?}");
    }
}

#[test]
fn the_manual_has_the_table() {
    let cell = |kind: MemoryKind, (access, mover)| match kind.reach(access, mover) {
        Some(Distance::Host) => "same host",
        Some(Distance::Process) => "same process",
        Some(_) => "anywhere",
        None => "no",
    };
    let columns =
        [Access::Transfer, Access::Map].map(|access| [(access, Mover::Cpu), (access, Mover::Gpu)]).concat();
    for &kind in MemoryKind::ALL {
        let cells: Vec<_> = columns.iter().map(|&column| cell(kind, column)).collect();
        let mut rows = include_str!("../../../docs/exchanges.md")
            .lines()
            .filter(|line| line.starts_with(&format!("| {kind}")));
        assert!(rows.any(|row| row.ends_with(&format!("| {} |", cells.join(" | ")))), "{kind}: {cells:?}");
    }
}

#[test]
fn imitation_refuses_a_layout_that_the_backend_would() {
    let refusal = |backend, host| {
        Sim::new(2)
            .imitate(backend)
            .layout(|rank| Placement { host: host * rank, process: rank, device: 0 })
            .run(|_| Ok(()))
            .err()
    };
    assert!(
        refusal(Backend::Nccl, 0).unwrap().summary.contains("same GPU")
            && refusal(Backend::Shm, 1).unwrap().summary.contains("one host")
    );
    assert_eq!((refusal(Backend::Nccl, 1), refusal(Backend::Shm, 0)), (None, None));
}

#[test]
fn a_reclaimed_buffer_can_be_changed_again() {
    rankwise::testing::ranks(2, |comm| {
        if comm.rank() == 1 {
            let mapping = comm.map_shared(0, Mover::Cpu)?;
            assert_eq!(mapping.as_slice::<f32>()?, [1.5; 4]);
            return Ok(mapping.release()?);
        }
        let mut buffer = comm.alloc::<f32>(4)?;
        buffer.fill(1.5);
        assert!(comm.share(buffer, 1)?.reclaim()?.into_buffer::<rankwise::HostBuffer<f32>>().is_some());
        Ok(())
    });
}

#[rstest]
fn imitation_knows_that_a_gpu_job_on_several_hosts_shares_no_host_memory(
    #[values(Backend::Gloo, Backend::Nccl)] backend: Backend,
) {
    let sim =
        Sim::new(3).imitate(backend).layout(|rank| Placement { host: rank / 2, process: rank, device: rank });
    let shared = sim.run(|comm| match comm.rank() {
        0 => Ok(comm.share(comm.alloc::<u8>(1)?, 1).map(drop)?),
        1 => Ok(comm.map_shared(0, Mover::Cpu).map(drop)?),
        _ => Ok(()),
    });
    assert_eq!(shared.is_ok(), backend == Backend::Gloo, "{shared:?}");
}
