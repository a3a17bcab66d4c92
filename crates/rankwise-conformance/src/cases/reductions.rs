//! Calls that compute.

use rankwise_core::{Comm, ReduceOp, bf16, f16};

use super::{COUNTS, ensure};
use crate::Checked;
use crate::memory::{On, blank, memories};
use crate::sample::{Sample, for_each_type, is_reduced, same};

pub(super) fn all_reduce<T: Sample>(on: On<'_>, count: usize, op: ReduceOp) -> Checked {
    let (comm, data) = (on.comm, T::input(on.comm.rank(), count));
    let (mut input, mut output) = (on.put(&data)?, on.blank(count)?);
    comm.all_reduce(&input, &mut output, op)?;
    is_reduced(&on.name::<T>("all_reduce", count), &on.get(&output)?, 0, op, comm.size())?;
    same(&on.name::<T>("the input of all_reduce", count), &on.get(&input)?, &data)?;
    comm.all_reduce_in_place(&mut input, op)?;
    is_reduced(&on.name::<T>("all_reduce_in_place", count), &on.get(&input)?, 0, op, comm.size())
}

pub(super) fn reduce<T: Sample>(on: On<'_>, count: usize, op: ReduceOp, root: usize) -> Checked {
    let (comm, data) = (on.comm, T::input(on.comm.rank(), count));
    // Off the root, the output may be empty.
    let room = if comm.rank() == root || comm.rank() % 2 == 0 { count } else { 0 };
    let (mut input, mut output) = (on.put(&data)?, on.blank(room)?);
    comm.reduce(&input, &mut output, op, root)?;
    comm.reduce_in_place(&mut input, op, root)?;
    let (name, in_place) = (on.name::<T>("reduce", count), on.name::<T>("reduce_in_place", count));
    if comm.rank() == root {
        is_reduced(&name, &on.get(&output)?, 0, op, comm.size())?;
        return is_reduced(&in_place, &on.get(&input)?, 0, op, comm.size());
    }
    same(&name, &on.get(&output)?, &blank(room))?;
    same(&in_place, &on.get(&input)?, &data)
}

pub(super) fn reduce_scatter<T: Sample>(on: On<'_>, count: usize, op: ReduceOp) -> Checked {
    let (comm, first) = (on.comm, on.comm.rank() * count);
    let mut data = T::input(comm.rank(), count * comm.size());
    let (mut input, mut output) = (on.put(&data)?, on.blank(count)?);
    comm.reduce_scatter(&input, &mut output, op)?;
    is_reduced(&on.name::<T>("reduce_scatter", count), &on.get(&output)?, first, op, comm.size())?;
    comm.reduce_scatter_in_place(&mut input, op)?;
    let (name, got) = (on.name::<T>("reduce_scatter_in_place", count), on.get(&input)?);
    is_reduced(&name, &got[first..][..count], first, op, comm.size())?;
    data[first..][..count].copy_from_slice(&got[first..][..count]);
    same(&name, &got, &data)
}

/// Each operator at an odd count, and the first at the small counts too.
fn variations<T: Sample>() -> impl Iterator<Item = (usize, ReduceOp)> {
    let [none, one, odd] = COUNTS;
    [(none, ReduceOp::Sum), (one, ReduceOp::Sum)].into_iter().chain(T::operators().map(move |op| (odd, op)))
}

pub(crate) fn all_reduce_gives_every_rank_the_result(comm: Comm) -> Checked {
    fn check<T: Sample>(on: On<'_>) -> Checked {
        variations::<T>().try_for_each(|(count, op)| all_reduce::<T>(on, count, op))
    }
    for on in memories(&comm) {
        for_each_type!(check(on));
    }
    Ok(())
}

pub(crate) fn reduce_writes_only_the_root(comm: Comm) -> Checked {
    fn check<T: Sample>(on: On<'_>) -> Checked {
        let roots = (0..on.comm.size()).cycle();
        variations::<T>().zip(roots).try_for_each(|((count, op), root)| reduce::<T>(on, count, op, root))
    }
    for on in memories(&comm) {
        for_each_type!(check(on));
        (0..comm.size()).try_for_each(|root| reduce::<i32>(on, 5, ReduceOp::Sum, root))?;
    }
    Ok(())
}

pub(crate) fn reduce_scatter_gives_each_rank_its_block(comm: Comm) -> Checked {
    fn check<T: Sample>(on: On<'_>) -> Checked {
        variations::<T>().try_for_each(|(count, op)| reduce_scatter::<T>(on, count, op))
    }
    for on in memories(&comm) {
        for_each_type!(check(on));
    }
    Ok(())
}

pub(crate) fn every_rank_gets_the_same_bits(comm: Comm) -> Checked {
    fn check<T: Sample>(on: On<'_>) -> Checked {
        for (count, op) in [(131, ReduceOp::Sum), (131, ReduceOp::Avg), (40_001, ReduceOp::Sum)] {
            let mut buffer = on.put(&T::input(on.comm.rank(), count))?;
            on.comm.all_reduce_in_place(&mut buffer, op)?;
            let (mine, mut first) = (on.get(&buffer)?, on.get(&buffer)?);
            on.comm.broadcast(&mut first, 0)?;
            same(&on.name::<T>("all_reduce, against rank 0's,", count), &mine, &first)?;
        }
        Ok(())
    }
    memories(&comm).try_for_each(|on| check::<f32>(on).and_then(|()| check::<bf16>(on)))
}

pub(crate) fn half_precision_means_do_not_overflow(comm: Comm) -> Checked {
    fn check<T: Sample>(on: On<'_>, large: T) -> Checked {
        for count in [131, 40_001] {
            let mut buffer = on.put(&vec![large; count])?;
            on.comm.all_reduce_in_place(&mut buffer, ReduceOp::Avg)?;
            let got = on.get(&buffer)?;
            let fits = got.iter().all(|mean| mean.matches(large, ReduceOp::Avg, on.comm.size()));
            ensure(fits, format!("{}: the mean of {large:?} is {:?}", on.name::<T>("avg", count), got[0]))?;
        }
        Ok(())
    }
    for on in memories(&comm) {
        [f16::MAX, f16::from_f32(-60_000.0)].into_iter().try_for_each(|large| check(on, large))?;
        [bf16::MAX, bf16::from_f32(-3e38)].into_iter().try_for_each(|large| check(on, large))?;
    }
    Ok(())
}

pub(crate) fn nan_loses_in_min_and_max(comm: Comm) -> Checked {
    fn check<T: Sample>(on: On<'_>, nan: T, one: T) -> Checked {
        let (rank, size) = (on.comm.rank(), on.comm.size());
        for op in [ReduceOp::Min, ReduceOp::Max] {
            // Each element is a number on one rank alone, and the last on none.
            let mut data: Vec<_> =
                (0..130).map(|index| if index % size == rank { one } else { nan }).collect();
            data.push(nan);
            let mut buffer = on.put(&data)?;
            on.comm.all_reduce_in_place(&mut buffer, op)?;
            let (name, got) = (on.name::<T>(&format!("{op} with NaN"), 131), on.get(&buffer)?);
            same(&name, &got[..130], &[one; 130])?;
            ensure(got[130].partial_cmp(&one).is_none(), format!("{name}: NaN alone gave {:?}", got[130]))?;
        }
        Ok(())
    }
    for on in memories(&comm) {
        check(on, f16::NAN, f16::ONE)?;
        check(on, bf16::NAN, bf16::ONE)?;
        check(on, f32::NAN, 1.0)?;
        check(on, f64::NAN, 1.0)?;
    }
    Ok(())
}
