//! `[[pool]]` in the configuration.

use serde::Deserialize;
use tcx_pki::{Result, require};
use tcx_proto::sizes::LEAST_VM_MIB;

use crate::{
    config::Config,
    fleet::{check_size, total_mib},
    vm::Size,
};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    vms: u32,
    memory_mib: Option<u32>,
    vcpus: Option<u32>,
}

impl Config {
    /// Each class's size, and how many VMs it has.
    pub fn pool_sizes(&self) -> impl Iterator<Item = (Size, u32)> {
        self.pool.iter().map(|class| {
            let memory_mib = class.memory_mib.unwrap_or(self.default_memory_mib);
            (Size { memory_mib, vcpus: class.vcpus.unwrap_or(1) }, class.vms)
        })
    }

    /// The memory of a full pool, if each VM takes `beside_mib` more than it has.
    pub fn pool_mib(&self, beside_mib: u64) -> u64 {
        let each = self
            .pool_sizes()
            .map(|(size, vms)| (u64::from(size.memory_mib) + beside_mib).saturating_mul(vms.into()));
        each.fold(0, u64::saturating_add)
    }

    pub fn check_pool(&self) -> Result<()> {
        for (number, (size, _)) in self.pool_sizes().enumerate() {
            require!(
                size.vcpus > 0 && size.memory_mib >= LEAST_VM_MIB,
                Malformed,
                "class {} of the pool is too small: vcpus must be at least 1, and memory_mib at least {LEAST_VM_MIB}",
                number + 1
            );
            check_size(size).map_err(|e| e.context("pool"))?;
            require!(
                self.pool_sizes().take(number).all(|(earlier, _)| earlier != size),
                Malformed,
                "two classes of the pool have {} MiB and {} vCPUs; keep one",
                size.memory_mib,
                size.vcpus
            );
        }
        let (mib, total) = (self.pool_mib(0), total_mib());
        require!(mib <= total, Malformed, "the pool has {mib} MiB, and this host {total}; give it fewer vms");
        let vms: u64 = self.pool_sizes().map(|(_, vms)| u64::from(vms)).sum();
        require!(
            self.max_vms.is_none_or(|most| vms <= most),
            Malformed,
            "the pool has {vms} VMs, which is more than max_vms; give it fewer"
        );
        self.kubelet.as_ref().map_or(Ok(()), |kubelet| kubelet.check())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_vm_suits_only_what_it_holds_and_half_fills(has in 1..2000u32, wants in 1..2000u32, vcpus in 1..3u32) {
            let suits = Size { memory_mib: has, vcpus }.suits(Size { memory_mib: wants, vcpus: 1 });
            prop_assert_eq!(suits, vcpus == 1 && wants <= has && has <= 2 * wants);
        }

        #[test]
        fn no_numbers_make_a_pool_larger_than_the_host(classes in prop::collection::vec(any::<[u32; 3]>(), 1..4), shift in 0..32u32) {
            let pool = classes.iter().map(|[vms, mib, vcpus]| {
                format!("[[pool]]\nvms = {}\nmemory_mib = {}\nvcpus = {}\n", vms >> shift, mib >> shift, vcpus % 3)
            });
            let config: Config = toml::from_str(&pool.collect::<String>()).unwrap();
            let mib: u128 = classes.iter().map(|[vms, mib, _]| u128::from(vms >> shift) * u128::from(mib >> shift)).sum();
            prop_assert!(config.check_pool().is_err() || mib <= total_mib().into());
        }
    }
}
