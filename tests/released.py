"""What the manual of the released version offers. Scripts rely on it, so nothing here may go."""

# Arguments in their order. `?` marks an optional one, and those after `*` go by name only.
FUNCTIONS = {
    "calibrate": "* caffe? gpu? output? timeout? progress?",
    "check": """
        model * memory? headroom? gpu? device? caffe? profile? weights? tests? timeout? progress?
    """,
    "check_command": "command * memory? headroom? gpu? device? caffe? timeout? progress?",
    "diagnose_log": "log * memory? headroom? overhead? engine? gpu? profile?",
    "estimate": "model * engine? profile? overhead? gpu? device? caffe? tests? freeze_to?",
    "fit": """
        model * memory? headroom? overhead? gpu? trained_on? engine? profile? effective_batch?
        min_batch? min_crop? max_batch? max_crop? prefer? grow? squeeze? tests? freeze_to? weights?
        caffe? device? verify? timeout? progress?
    """,
    "gpus": "",
    "load": "source * deploy? net? test_net? root? mode? define? data_shape? stage? level? config?",
    "plot": """
        model path * memory? headroom? engine? profile? overhead? gpu? device? caffe? tests?
        freeze_to?
    """,
    "read": "source",
    "register_layer": "name needs * independent_samples? batch_field?",
    "run_training": """
        model * weights? snapshot? gpu? device? memory? headroom? caffe? profile? log? progress?
        notify?
    """,
    "set": """
        model * batch_size? test_batch_size? crop_size? effective_batch? gpu? trained_on? tests?
        freeze_to? weights? engine? profile? overhead? caffe?
    """,
    "split_hdf5": "list_file output * max_size root? progress?",
}
METHODS = {
    "Estimate.under": "self profile",
    "Plan.diff": "self",
    "Plan.write": "self folder",
    "Plan.write_in_place": "self",
    "Prototxt.get": "self field * layer? phase?",
    "Prototxt.get_all": "self field * layer? phase?",
    "Prototxt.set": "self field value * layer? phase?",
    "Prototxt.add": "self field value * layer? phase?",
    "Prototxt.remove": "self field * layer? phase?",
    "Prototxt.add_layer": "self layer * after? before? first? phase?",
    "Prototxt.remove_layer": "self name * phase?",
    "Prototxt.diff": "self",
    "Prototxt.write": "self path",
}
DATACLASSES = {
    "Calibration": "profile path runs unmeasured warnings",
    "Change": "file line field old new",
    "Diagnosis": """
        cause summary framework? phase? requested_bytes? line? advice? warnings? estimate? plan?
    """,
    "Estimate": """
        engine parts overhead_parts cudnn_handles host_bytes complete blob_too_large nets warnings
        largest_hdf5? other_engine? profile?
    """,
    "Gpu": """
        number index name uuid? bus_id? total_bytes? used_bytes? free_bytes? processes? capability?
        driver?
    """,
    "GpuProcess": "pid name used_bytes",
    "LayerEstimate": "name type parts",
    "LayerNeeds": "tops weights? scratch_bytes?",
    "Location": "file line column text",
    "NetEstimate": "phase batch_size blobs layers",
    "Notice": "code message",
    "Part": "path source rows size",
    "Plan": """
        model settings changes before after training warnings fits? budget_bytes? verified?
        unverified? trials? peak_bytes? advice?
    """,
    "Profile": "name basis context cudnn thread handle stream workspace algorithm",
    "Progress": "phase iteration max_iter loss seconds_left used_bytes",
    "Prototxt": "path document original first_text",
    "Score": "test_net iteration name value",
    "Settings": """
        batch_size iter_size test_batch_sizes test_iters crop_size
    """,
    "Split": "list_file parts warnings",
    "TrainingRun": "outcome device iteration message solver snapshot log restarts warnings scores?",
    "Trial": "outcome device peak_bytes phase message warnings? survived? budget_bytes?",
    "Written": "model paths backups? changes? warnings?",
}
ERRORS = [
    "CaffeError",
    "EditError",
    "FileError",
    "GpuError",
    "NetError",
    "OptionError",
    "ParseError",
    "ProtofitError",
]

# Properties, and the public part of the types whose other fields may change.
ATTRIBUTES = {
    "a model": "files root mode warnings",
    "an estimate": "buffer_bytes overhead_bytes total_bytes",
    "a file": "path data",
    "a notice": "gravity",
    "a prototxt": "path data layer_names",
    "settings": "prefetch plain_layers",
}
LAYER_ATTRIBUTES = "name type integer integers text flag"  # Of what a registered rule is given.

# `=` marks a flag that takes a value, and is followed by its choices.
_MODEL = """
    --mode=train|inference --deploy= --net= --test-net= --root= --define= --data-shape= --stage=
    --level= --config= -v --verbose
"""
FLAGS = {
    "": "-h --version",
    "fit": f"""
        -h {_MODEL} --memory= --headroom= -o= --output= --in-place --min-batch= --min-crop=
        --prefer=batch|crop --grow --squeeze --effective-batch= --gpu= --trained-on=
        --engine=caffe|cudnn --overhead= --weights= --caffe= --device=gpu|cpu --no-verify
        --timeout= --json --max-batch= --max-crop= --no-squeeze --tests=run|skip --freeze-to=
        --profile=
    """,
    "set": f"""
        -h {_MODEL} --batch-size= --test-batch-size= --crop-size= --effective-batch= -o= --output=
        --in-place --gpu= --trained-on= --weights= --engine=caffe|cudnn --overhead= --caffe=
        --no-verify --json --tests=run|skip --freeze-to= --profile=
    """,
    "estimate": f"""
        -h {_MODEL} --engine=caffe|cudnn --overhead= --memory= --headroom= --gpu= --device=gpu|cpu
        --caffe= --plot= --json --tests=run|skip --freeze-to= --profile=
    """,
    "check": f"""
        -h {_MODEL} --memory= --headroom= --gpu= --device=gpu|cpu --caffe= --weights= --timeout=
        --json --tests=run|skip --profile=
    """,
    "train": f"""
        -h {_MODEL} --weights= --snapshot= --gpu= --device=gpu|cpu --memory= --headroom= --caffe=
        --log= --json --profile=
    """,
    "gpus": "-h --watch --json",
    "calibrate": "-h --caffe= --gpu= -o= --output= --timeout= --json",
    "diagnose": """
        -h --memory= --headroom= --overhead= --engine=caffe|cudnn --gpu= --json --profile= -v
        --verbose
    """,
    "split-hdf5": "-h --max-size= -o= --output= --root= --json",
}


def _within(parent, keys):
    return " ".join(f"{parent}.{key}" for key in keys.split())


# A command line, and the keys that it prints, as dotted paths.
_WARNINGS = "warnings.code warnings.message"
_SETTINGS = """
    batch_size iter_size test_batch_sizes test_iters crop_size prefetch plain_layers
"""
_ESTIMATE = f"""
    buffer_bytes cudnn_handles overhead_bytes total_bytes host_bytes complete engine other_engine
    profile profile_basis parts overhead_parts nets.phase nets.batch_size nets.blobs {_WARNINGS}
"""
_PLAN = f"""
    changes.file changes.line changes.field changes.old changes.new training written backups
    {_within("before", _ESTIMATE)} {_within("after", _ESTIMATE)} {_within("settings", _SETTINGS)}
    {_WARNINGS}
"""
JSON_KEYS = {
    "estimate stored.prototxt --json": f"{_ESTIMATE} other_engine.engine other_engine.total_bytes",
    "estimate stored.prototxt --engine cudnn --json": """
        parts.weights parts.gradients parts.history parts.activations parts.scratch parts.prefetch
        parts.test_nets overhead_parts.context overhead_parts.handles overhead_parts.workspace
        overhead_parts.rounding
    """,
    "set stored.prototxt --batch-size 8 --json": _PLAN,
    "fit stored.prototxt --effective-batch 8 --no-verify --json": f"""
        {_PLAN} fits budget_bytes verified trials peak_bytes
    """,
    "check solver.prototxt --memory 1GiB --caffe CAFFE --json": f"""
        outcome device peak_bytes phase message {_WARNINGS} survived budget_bytes
    """,
    "check --json -- true": """
        outcome device peak_bytes phase message warnings survived budget_bytes
    """,
    "train solver.prototxt --caffe CAFFE --headroom 5 --json": f"""
        outcome device iteration message solver snapshot log restarts scores {_WARNINGS}
    """,
    "gpus --json": """
        gpus.number gpus.index gpus.name gpus.uuid gpus.bus_id gpus.total_bytes gpus.used_bytes
        gpus.free_bytes gpus.processes.pid gpus.processes.name gpus.processes.used_bytes warnings
    """,
    "diagnose train.log --memory 2GiB --json": f"""
        cause framework phase requested_bytes line summary advice estimated_bytes fits {_WARNINGS}
        {_within("settings", _SETTINGS)}
    """,
    "split-hdf5 list.txt --max-size 1MiB -o parts --json": f"""
        list parts.file parts.source parts.first_row parts.rows parts.bytes {_WARNINGS}
    """,
    "estimate absent.prototxt --json": "error",
    "estimate --json": "error",
}

# A `hungry` Caffe needs more than the card has. A `broken` one dies for another reason.
EXIT_STATUSES = {
    "estimate solver.prototxt --memory 1MiB": 0,
    "set solver.prototxt --batch-size 8": 0,
    "fit solver.prototxt --caffe CAFFE": 0,
    "check solver.prototxt --caffe CAFFE": 0,
    "train solver.prototxt --caffe CAFFE": 0,
    "check --memory 1GiB --headroom 5% --device cpu --timeout 60 -- true": 0,
    "gpus": 0,
    "diagnose train.log": 0,
    "split-hdf5 list.txt --max-size 1MiB -o parts": 0,
    "fit solver.prototxt --memory 1MiB --no-verify": 1,
    "hungry: check solver.prototxt --caffe CAFFE": 1,
    "hungry: train solver.prototxt --caffe CAFFE": 1,
    "estimate absent.prototxt": 2,
    "estimate solver.prototxt --no-such-flag": 2,
    "set solver.prototxt --batch-size 7": 2,
    "broken: fit solver.prototxt --caffe CAFFE": 3,
    "broken: check solver.prototxt --caffe CAFFE": 3,
    "broken: train solver.prototxt --caffe CAFFE": 3,
    "check --timeout 0.1 -- sleep 60": 3,
    "train solver.prototxt --caffe ./interrupted/caffe": 130,
}
SIGNAL_STATUSES = {"SIGHUP": 129, "SIGINT": 130, "SIGTERM": 143}

WARNING_CODES = """
    advice ambiguous_net assumed_bound assumed_loss assumed_profile assumed_shape batch_elsewhere
    batch_norm blob_too_large cached_data calibration_dropped counts_passes crashed crop_cuts
    crop_impossible crop_unchecked cudnn_2d_only deploy_kept deploy_not_given derived_rule
    desktop_not_counted diverged effective_batch empty_input fed_by_script file_per_batch
    foreign_fields fork frozen given_shape gpu_order headroom_taken host_memory idle_not_measured
    idle_test_net ignore_label later_run learned_shapes less_free library_not_read log_lost
    loss_weight many_handles matched_priors mended mixes_samples needs_fork
    net_path no_iter_size no_model no_snapshot_on_stop no_solver not_calibrated not_real_size
    old_dialect one_share output_size overwritten_gradient parameter_layer placeholder recurrent
    refitted renamed replaced resized results_depend_on_batch resumed scale_batch_1 scales_differ
    several_cards shapes_not_learned shuffle snapshot_folder_missing snapshot_folder_read_only
    snapshot_skipped snapshots_kept solver_factors squeezed_engine squeezed_prefetch stand_in_data
    stand_in_size started_over stopped stopping survived takes_free_memory test_coverage
    test_net_missing test_net_not_run tests_skipped tiny_size trial_failed try_squeeze unknown_gpu
    unknown_layer unknown_shape unknown_solver unknown_training unscalable_loss varying_size
    weights_missing weights_reshaped went_on whole_card_measured
"""
