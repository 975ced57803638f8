"""A drive that fails, stalls or stops gives the right bytes or an error, and then works again."""

from tests.support.programs import assert_refused, wait_until
from tests.vfio.guest import TIMEOUT_S
from tests.vfio.machine import (
    ADDRESS,
    COMMAND,
    D0,
    D3,
    FAULTY,
    MEMORY_ONLY,
    MIB,
    PLAIN,
    POWER_STATE,
    SMALL_MDTS,
    VERIFY,
    count_read_errors,
    count_reads_of,
    count_resets,
    failed_byte,
    ioserver,
    watching,
    write_config,
)

BAD_ONCE, BAD_ALWAYS = 5 * MIB, 23 * MIB


def test_a_read_that_fails_once_is_tried_again(guest):
    with (
        watching(guest, FAULTY) as trace,
        ioserver(guest, FAULTY) as server,
        guest.bad_blocks(FAULTY, [BAD_ONCE], once=True),
    ):
        guest.ok(VERIFY)
    assert count_read_errors(trace) == 1
    assert count_resets(trace) == 0
    assert "unrecovered read error" in server.log()
    assert count_reads_of(trace, BAD_ONCE) == 2


def test_a_block_that_never_reads_is_reported_and_the_rest_still_reads(guest):
    start = 20 * MIB
    with (
        watching(guest, FAULTY) as trace,
        ioserver(guest, FAULTY, f"--nvme-lba {start // 512}"),
        guest.bad_blocks(FAULTY, [BAD_ALWAYS]),
    ):
        line = assert_refused(
            guest.run(VERIFY), FAULTY.address, "unrecovered read error", "4 tries"
        )
        guest.ok(f"head -c {BAD_ALWAYS - start} /tmp/pattern >/tmp/part")
        guest.ok(f"verify_drive {ADDRESS} /tmp/part")
    assert count_read_errors(trace) == 4
    assert 0 <= BAD_ALWAYS - start - failed_byte(line) < MIB // 2


def test_success_without_data_is_an_error(guest):
    with watching(guest, PLAIN), ioserver(guest, PLAIN):
        assert_refused(guest.run(f"lose_pages {ADDRESS}"), "its data did not arrive")


def test_a_time_out_resets_the_drive_and_the_reads_go_on(guest):
    with (
        watching(guest, SMALL_MDTS) as trace,
        ioserver(guest, SMALL_MDTS, "--nvme-lba 1 --nvme-timeout 2000") as server,
    ):
        guest.throttle(SMALL_MDTS, 1)
        with guest.start(VERIFY) as reader:
            server.await_words("has not answered in 2000 ms; resetting it")
            guest.throttle(SMALL_MDTS, 0)
            assert reader.wait() == 0, reader.log()
    assert count_resets(trace) >= 1


def test_a_drive_that_always_times_out_is_reported(guest):
    with (
        watching(guest, SMALL_MDTS) as trace,
        ioserver(guest, SMALL_MDTS, "--nvme-lba 1 --nvme-timeout 100") as server,
    ):
        guest.throttle(SMALL_MDTS, 1)
        assert_refused(guest.run(VERIFY), "has not answered in 100 ms", "4 tries")
        assert server.end() == 0
    assert count_resets(trace) >= 4


def test_a_controller_that_has_stopped_is_reset(guest):
    """Without the right to start DMA it fails fatally, long before any time-out."""
    options = "--nvme-timeout 3600000"
    with watching(guest, PLAIN) as trace, ioserver(guest, PLAIN, options) as server:
        write_config(guest, PLAIN, COMMAND, MEMORY_ONLY)
        guest.ok(VERIFY)
    assert "the controller has stopped" in server.log()
    assert count_resets(trace) == 1


def test_a_reset_that_fails_is_reported_and_a_later_read_tries_again(guest):
    """Linux does not wake a drive that it has not put to sleep."""
    with watching(guest, PLAIN), ioserver(guest, PLAIN):
        write_config(guest, PLAIN, COMMAND, MEMORY_ONLY)
        write_config(guest, PLAIN, POWER_STATE, D3)
        result = guest.run(VERIFY)
        write_config(guest, PLAIN, POWER_STATE, D0)
        assert_refused(result, PLAIN.address, "a reset has failed", "does not wake")
        guest.ok(VERIFY)


def test_an_ioserver_that_is_killed_in_mid_read_can_be_started_again(guest):
    with watching(guest, SMALL_MDTS) as trace:
        with ioserver(guest, SMALL_MDTS, "--nvme-lba 1") as server:
            guest.throttle(SMALL_MDTS, 50)
            with guest.start(VERIFY) as reader:
                assert wait_until(lambda: trace.in_flight()[-1] >= 32, TIMEOUT_S)
                assert server.end("KILL") == 128 + 9
                assert reader.wait() == 1
                assert "ntx-ioserver" in reader.log()
                assert "has gone" in reader.log()
        guest.throttle(SMALL_MDTS, 0)
        with ioserver(guest, SMALL_MDTS, "--nvme-lba 1"):
            guest.ok(VERIFY)
