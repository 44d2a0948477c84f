//! `kubectl-fpga` on a node, against both drivers.

use anyhow::Result;

use crate::{
    Testbed,
    bitstream::Gbs,
    cluster::Level,
    daemons::Replicas,
    expect::{fails_with, mentions},
    ids::{ARRIA10, ARRIA10_DCP10, NLB0, NLB0_RESOURCE, NLB3, SLOTS},
    runner::Suite,
    simulator::{CardSpec, SimulatedCard},
    testbed::Setup,
    tests,
};

pub const SUITE: Suite = Suite {
    name: "card_commands",
    setup: Setup { level: Level::ControlPlane, cards: true, gatefold: Some(Replicas::new(0, 0)) },
    tests: tests![
        looking_at_cards_opens_a_port_only_on_request,
        an_installed_bitstream_is_loaded_once_unless_forced,
        a_dry_run_opens_resets_and_changes_nothing,
        force_overrides_neither_the_interface_nor_an_open_port,
        a_port_is_released_and_assigned_again,
        a_load_that_yields_another_function_is_a_failure,
        recover_enables_an_idle_card_after_a_failed_load,
    ],
};

const REFUSED: &str = "exit status: 3";
const CARD_FAILED: &str = "exit status: 4";

fn one_card_of_each_driver(bed: &Testbed) -> Result<[SimulatedCard; 2]> {
    Ok([bed.cards()?.plug(CardSpec::dfl(SLOTS[0]))?, bed.cards()?.plug(CardSpec::intel_fpga(SLOTS[1]))?])
}

fn file(bed: &Testbed, bitstream: Gbs) -> Result<String> {
    bed.sandbox.write("given.gbs", bitstream.bytes())
}

fn looking_at_cards_opens_a_port_only_on_request(bed: &Testbed) -> Result<()> {
    let cards = one_card_of_each_driver(bed)?;
    mentions(&bed.fpga(&["card", "list"])?, &[SLOTS[0], SLOTS[1]])?;
    let inventory = bed.fpga_json(&["inventory"])?;
    for (index, card) in cards.iter().enumerate() {
        assert_eq!(inventory["cards"][index]["resources"][0], NLB0_RESOURCE);
        mentions(&bed.fpga(&["card", "info", &card.address])?, &[ARRIA10, NLB0])?;
        assert_eq!(card.port(0)?.opens, 0);
        assert_eq!(bed.fpga_json(&["card", "info", &card.address, "--open"])?["devices"]["apiVersion"], 0);
        assert_eq!(card.port(0)?.opens, 1);
    }
    Ok(())
}

fn an_installed_bitstream_is_loaded_once_unless_forced(bed: &Testbed) -> Result<()> {
    bed.fpga(&["bitstream", "install", &file(bed, Gbs::new(ARRIA10, NLB3))?])?;
    for card in one_card_of_each_driver(bed)? {
        for (flags, result, loads) in
            [(&[][..], "programmed", 1), (&[], "unchanged", 1), (&["--force"], "programmed", 2)]
        {
            let report = bed.fpga_json(&[&["card", "program", &card.address, "--afu", NLB3], flags].concat())?;
            assert_eq!(report["result"], result);
            assert_eq!((&*card.port(0)?.afu, card.port(0)?.loads), (NLB3, loads));
        }
    }
    Ok(())
}

fn a_dry_run_opens_resets_and_changes_nothing(bed: &Testbed) -> Result<()> {
    let file = file(bed, Gbs::new(ARRIA10, NLB3))?;
    for card in one_card_of_each_driver(bed)? {
        // A rebind would show as a new node.
        card.renumber_at_next_bind()?;
        let (address, before) = (&*card.address, (card.port(0)?, card.port_node(0)?));
        for command in [&["program", address, &file][..], &["release", address], &["recover", address]] {
            assert_eq!(bed.fpga_json(&[&["card"], command, &["--dry-run"]].concat())?["dryRun"], true);
            assert_eq!((card.port(0)?, card.port_node(0)?), before, "{command:?}");
        }
        bed.fpga(&["card", "release", address])?;
        bed.fpga(&["card", "assign", address, "--dry-run"])?;
        assert!(card.port_node(0).is_err());
    }
    bed.fpga(&["bitstream", "install", &file, "--dry-run"])?;
    assert_eq!(bed.gatefold()?.bitstreams.read_dir()?.count(), 0);
    assert_eq!(bed.sandbox.folder.join("agents").read_dir().into_iter().flatten().count(), 0);
    Ok(())
}

fn force_overrides_neither_the_interface_nor_an_open_port(bed: &Testbed) -> Result<()> {
    for card in one_card_of_each_driver(bed)? {
        let program = |interface| {
            bed.fpga(&["card", "program", &card.address, &file(bed, Gbs::new(interface, NLB3))?, "--force"])
        };
        fails_with(program(ARRIA10_DCP10), &[ARRIA10_DCP10, ARRIA10, REFUSED])?;
        assert_eq!(card.port(0)?.opens, 0);

        let _held = card.hold_port(0)?;
        fails_with(program(ARRIA10), &["in use", REFUSED])?;
        for command in ["release", "recover"] {
            fails_with(bed.fpga(&["card", command, &card.address, "--force"]), &["in use", REFUSED])?;
        }
        assert_eq!((card.port(0)?.loads, card.port(0)?.resets), (0, 0));
    }
    Ok(())
}

fn a_port_is_released_and_assigned_again(bed: &Testbed) -> Result<()> {
    for card in one_card_of_each_driver(bed)? {
        fails_with(bed.fpga(&["card", "assign", &card.address]), &["has not released port 0", REFUSED])?;
        bed.fpga(&["card", "release", &card.address])?;
        assert!(card.port_node(0).is_err());
        bed.fpga(&["card", "assign", &card.address])?;
        assert!(card.port_node(0)?.exists());
    }
    Ok(())
}

fn a_load_that_yields_another_function_is_a_failure(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    let file = file(bed, Gbs::new(ARRIA10, NLB3).really_holding(NLB0))?;
    fails_with(bed.fpga(&["card", "program", &card.address, &file]), &["should hold function", NLB3, CARD_FAILED])
}

fn recover_enables_an_idle_card_after_a_failed_load(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    let file = file(bed, Gbs::new(ARRIA10, NLB3))?;
    let program = || bed.fpga(&["card", "program", &card.address, &file]);
    card.fail_next_load()?;
    fails_with(program(), &["CRC error", "card recover", CARD_FAILED])?;
    assert!(card.port(0)?.disabled);

    bed.fpga(&["card", "recover", &card.address])?;
    assert!(!card.port(0)?.disabled);
    fails_with(program(), &["quarantined", REFUSED])?;
    let digest = bed.fpga_json(&["bitstream", "info", &file])?["digest"].take();
    bed.fpga(&["bitstream", "quarantine", "lift", digest.as_str().unwrap_or_default()])?;
    program()?;
    assert_eq!(card.port(0)?.afu, NLB3);
    Ok(())
}
