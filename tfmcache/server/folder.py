"""The data folder: making it, and the checkpoints and budget that it is tied to."""

from contextlib import suppress
from dataclasses import replace

from tfmcache.errors import InputError
from tfmcache.server import database
from tfmcache.server.entries import Damage, Event
from tfmcache.server.settings import Settings
from tfmcache.server.store import Store
from tfmcache.serving.pool import StreamPool
from tfmcache.serving.setup import find_checkpoint, open_checkpoint

FINGERPRINT_DIGITS = 16
# What a store was made with, and must be opened with. It has the last once it has held a regression stream.
CLASSIFIER, REGRESSOR = "fingerprint", "regressor_fingerprint"
FIXED = ("shards", CLASSIFIER, "budget", REGRESSOR)


def prepare_folder(settings: Settings) -> Settings:
    """Only a folder with no shard at all is new, so that a lost shard is not taken for an empty one."""
    settings = replace(settings, data=settings.data.expanduser().resolve())
    paths = [settings.shard_path(index) for index in range(settings.shards)]
    if not any(settings.data.glob("shard-*.*")):
        # A mistyped option leaves nothing behind.
        _load_pools(settings.checkpoint, settings.regressor, settings.budget, "cpu")
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in paths:
            database.rebuild(path)
    for path in paths:
        if not path.exists() and not settings.salvage:
            raise InputError(
                f"{path} is missing. If the folder was made with fewer --shards, go back to that; "
                "if not, restore it from a backup, or use --salvage"
            )
    return settings


def open_pools(settings: Settings, store: Store) -> dict[str, StreamPool]:
    """By task, with the store's own checkpoints and budget unless the settings upgrade it to others."""
    made = store.made_with
    if made and not (all(isinstance(made.get(key), str) for key in FIXED[:3]) and made["budget"].isdecimal()):
        if not settings.salvage:
            raise InputError(
                f"{store.path} has damaged settings: use --salvage, with its --checkpoint and --budget"
            )
        made = {}
    kept = {} if settings.upgrade else made
    pools = _load_pools(
        settings.checkpoint or _own_checkpoint(store, kept, "checkpoint", CLASSIFIER),
        settings.regressor or _own_checkpoint(store, kept, "regressor", REGRESSOR),
        settings.budget or int(kept.get("budget", 0)) or None,
        settings.device,
    )
    classifier, regressor = (pool.setup.checkpoint for pool in pools.values())
    store.regressor = {"regressor": regressor.name, REGRESSOR: regressor.fingerprint[:FINGERPRINT_DIGITS]}
    wanted = {
        "shards": str(settings.shards),
        CLASSIFIER: classifier.fingerprint[:FINGERPRINT_DIGITS],
        "budget": str(pools["classification"].setup.budget),
        "checkpoint": classifier.name,
    } | (store.regressor if REGRESSOR in made else {})
    changed = [key for key in FIXED if key in made and made[key] != wanted[key]]
    if changed and (changed[0] == "shards" or not settings.upgrade):
        key = changed[0]
        option = {CLASSIFIER: "checkpoint of fingerprint", REGRESSOR: "regressor of fingerprint"}.get(
            key, key
        )
        advice = "go back to that" if key == "shards" else "leave the option out, or add --upgrade"
        raise InputError(f"{store.path} was made with --{option} {made[key]}, not {wanted[key]}; {advice}")
    if made != wanted:
        if changed:
            print(f"Upgrading the streams in {store.path}", flush=True)
            for _ in store.check_all():  # a bad page would spoil the transaction
                pass
        with database.transaction(store.db):  # one for all, so that a crash leaves the shard as it was
            for name in store if changed else ():
                with suppress(Damage):  # it stays damaged
                    profile = store.find(name)
                    if {"budget", REGRESSOR if profile.regresses else CLASSIFIER} & {*changed}:
                        _relearn(name, store, pools[profile.task])
            store.db.execute("DELETE FROM made_with")
            store.db.executemany("INSERT INTO made_with VALUES (?, ?)", wanted.items())
    return pools


def _load_pools(
    checkpoint: str | None, regressor: str | None, budget: int | None, device: str | None
) -> dict[str, StreamPool]:
    classes = StreamPool(checkpoint, budget, device)
    numbers = StreamPool(regressor or "regressor", classes.setup.budget, device)
    classes.setup.require_task("classification", "--checkpoint, unlike --regressor,")
    numbers.setup.require_task("regression", "--regressor")
    classes.refuses_fractions = False  # A log may hold them from before; new ones are refused on arrival.
    return {"classification": classes, "regression": numbers}


def _own_checkpoint(store: Store, made: dict[str, str], option: str, key: str) -> str | None:
    """By its fingerprint, since a later release may ship other weights under the same name."""
    if key not in made:
        return None
    source = find_checkpoint(made.get(option, "default"), made[key])
    with suppress(InputError):
        if open_checkpoint(source).fingerprint.startswith(made[key]):
            return source
    raise InputError(
        f"{store.path} was made with the {option} {made.get(option, '')} ({made[key]}), "
        f"which is not here: name its file with --{option}, or move to another with --upgrade"
    )


def _relearn(name: str, store: Store, pool: StreamPool) -> None:
    profile = store.find(name)
    snapshot, saved = store.entries.read_snapshot(profile.uid)
    try:
        pool.open(name, snapshot, relearn=snapshot is not None)
        for number in range(saved, profile.logged):
            event = Event(*store.entries.get("log", profile.uid, number + 1))
            if event.label is None:
                pool.predict([name], [event.features], [event.gap])
            else:
                pool.learn([name], [event.features], [event.label])
    except InputError as error:
        raise InputError(f"{store.path} was not upgraded, because of the stream {name!r}: {error}") from None
    if snapshot:
        store.entries.write_snapshot(profile.uid, pool.snapshot(name), profile.logged)
    pool.close(name)
