//! Finds out what a container was granted, and gathers the files for it. No card is touched here.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail};
use gatefold_bitstream::{Bitstream, Description};
use gatefold_model::{
    admission::Holding,
    assignment,
    card::Card,
    ledger::{Allocation, Holder, Listed},
    mapping::Grant,
    mode::Mode,
    offer::Device,
    resource,
};
use tonic::{Code, Status};

use super::Starter;

pub type Bitstreams = BTreeMap<Grant, Arc<Bitstream>>;

impl Starter {
    /// Stores each allocation's grant, unless it has one, and returns the bitstreams.
    pub(super) async fn entitle(&self, allocations: &[Allocation], cards: &[Card]) -> Result<Bitstreams> {
        let Some(first) = allocations.first() else { return Ok(Bitstreams::new()) };
        let is_settled = allocations.iter().all(|allocation| allocation.authorised);
        match first.device.mode {
            Some(Mode::Region) if is_settled => {
                let may_need_a_load =
                    allocations.iter().zip(cards).filter(|(held, card)| !self.is_still_loaded(held, card));
                self.bitstreams(may_need_a_load.filter_map(|(held, _)| held.grant), allocations).await
            }
            Some(Mode::Region) => self.assign_functions(&first.device, allocations, cards).await,
            Some(Mode::RegionDevel) if !is_settled => {
                self.region_holding(allocations).await?;
                self.update(allocations, |_, allocation| allocation.authorised = true).map(|_| Bitstreams::new())
            }
            None if first.device.takes_xclbin => {
                if !is_settled {
                    self.settle_xclbins(&first.device, allocations).await?;
                }
                self.provide_xclbins(allocations).await.map(|()| Bitstreams::new())
            }
            _ => Ok(Bitstreams::new()),
        }
    }

    /// A restart with a pinned file needs no more than the record, which spares reading the file.
    fn is_still_loaded(&self, held: &Allocation, card: &Card) -> bool {
        let holds = |digest| {
            held.device.ports.iter().all(|port| gatefold_device::holds(&self.node.records, card, *port, digest))
        };
        held.cleared && held.grant.and_then(|grant| grant.digest).is_some_and(holds)
    }

    async fn region_holding(&self, allocations: &[Allocation]) -> Result<(Holder, Holding)> {
        let holder = self.holder(allocations).await?;
        let holder =
            holder.context("kubelet names no holder for the region; a plain init container cannot have one")?;
        let holding = self.uplink.holding(holder.clone()).await.context("the container's grant is not confirmed")?;
        if let Some(Device { id, mode, .. }) =
            allocations.iter().map(|held| &held.device).find(|device| device.mode != holding.mode)
        {
            bail!(
                "{holder} was not granted a region in mode {}, in which device {id} is offered",
                gatefold_proto::text(*mode)
            );
        }
        Ok((holder, holding))
    }

    async fn assign_functions(
        &self,
        device: &Device,
        allocations: &[Allocation],
        cards: &[Card],
    ) -> Result<Bitstreams> {
        let (holder, Holding { mut grants, .. }) = self.region_holding(allocations).await?;
        grants.retain(|grant| resource::region(grant.interface) == device.resource);
        let bitstreams = self.bitstreams(grants.iter().copied(), allocations).await?;
        let ports: Vec<_> = allocations
            .iter()
            .zip(cards)
            .flat_map(|(held, card)| held.device.ports.iter().map(move |port| (card, *port)))
            .collect();
        let holds = |&(card, port): &(&Card, u32), grant: &Grant| {
            bitstreams
                .get(grant)
                .is_some_and(|bitstream| gatefold_device::holds(&self.node.records, card, port, bitstream.digest()))
        };
        let assigned = assignment::assign(&ports, &grants, holds)
            .with_context(|| format!("{holder} has {} grant(s) for {} port(s)", grants.len(), ports.len()))?;
        self.update(allocations, |index, allocation| {
            (allocation.authorised, allocation.grant) = (true, assigned.get(index).copied())
        })?;
        Ok(bitstreams)
    }

    async fn bitstreams(&self, grants: impl Iterator<Item = Grant>, allocations: &[Allocation]) -> Result<Bitstreams> {
        let mut bitstreams = Bitstreams::new();
        for grant in grants.collect::<std::collections::BTreeSet<_>>() {
            let bitstream = match grant.digest {
                Some(digest) => {
                    let read = |file: &gatefold_bitstream::cache::Cached| {
                        Bitstream::read(file.path()).map(|read| (read.digest(), read))
                    };
                    self.delivery.read(digest, self.holder(allocations).await?.as_ref(), read).await?.1
                }
                None => {
                    let store = self.store.clone();
                    tokio::task::spawn_blocking(move || store.find(grant.interface, grant.afu)).await??
                }
            };
            bitstreams.insert(grant, Arc::new(bitstream));
        }
        Ok(bitstreams)
    }

    /// Most holders of such a card want no xclbin. They start without the controller, unless an xclbin is known to be
    /// on offer for it, and the question is put again at each restart.
    async fn settle_xclbins(&self, device: &Device, allocations: &[Allocation]) -> Result<()> {
        let Some(holder) = self.holder(allocations).await? else { return Ok(()) };
        let holding = match self.uplink.holding(holder).await {
            Ok(holding) => holding,
            Err(error) if !is_refusal(&error) && !self.node.ledger().xclbin_resources.contains(&device.resource) => {
                return Ok(());
            }
            Err(error) => return Err(error.context("the container's grant is not confirmed")),
        };
        let own = holding.xclbins.iter().filter(|xclbin| xclbin.resource == device.resource);
        let xclbins: BTreeMap<_, _> = own.map(|xclbin| (xclbin.unit, xclbin.digest)).collect();
        self.update(allocations, |_, allocation| (allocation.authorised, allocation.xclbins) = (true, xclbins.clone()))
            .map(drop)
    }

    async fn provide_xclbins(&self, allocations: &[Allocation]) -> Result<()> {
        let Some(Allocation { xclbins, xclbin_dir: Some(name), .. }) = self.update(allocations, |_, _| ())?.pop()
        else {
            return Ok(());
        };
        let mut files = BTreeMap::new();
        for (unit, digest) in xclbins {
            let read =
                |file: &gatefold_bitstream::cache::Cached| Description::read(file.path()).map(|read| (read.digest, ()));
            files.insert(unit, self.delivery.read(digest, self.holder(allocations).await?.as_ref(), read).await?.0);
        }
        let paths = files.iter().map(|(unit, file)| (*unit, file.path())).collect();
        self.node.xclbin_dirs.fill(&name, &paths).context("cannot put the xclbins into the container's directory")
    }

    /// `None` unless kubelet names one holder for them all. For a plain init container it names none, or later ones.
    async fn holder(&self, allocations: &[Allocation]) -> Result<Option<Holder>> {
        let mut listed = self.pods.list().await?;
        listed.retain(|entry| {
            allocations.iter().any(|held| held.device.id == entry.id && held.device.resource == entry.resource)
        });
        let has_all = |first: &&Listed| {
            listed.len() == allocations.len() && listed.iter().all(|entry| entry.holder == first.holder)
        };
        Ok(listed.first().filter(has_all).map(|first| first.holder.clone()))
    }
}

/// Whether the controller answered, and said no.
fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::FailedPrecondition)
}
