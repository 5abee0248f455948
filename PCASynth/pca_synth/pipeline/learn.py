"""The learning stage: templates, registrations, shape models and the atlases' votes."""

from collections import Counter
from dataclasses import asdict, astuple, dataclass, replace
from statistics import median

from pca_synth.errors import InputError
from pca_synth.events import emit
from pca_synth.geometry.intensity import Modality
from pca_synth.io.arrays import compute_content_key, compute_contours_key
from pca_synth.io.output_directory import OnConflict, OutputDirectory
from pca_synth.io.parallel import map_in_parallel
from pca_synth.io.tables import write_table
from pca_synth.pipeline.cohorts import Cohorts, PopulationScan
from pca_synth.pipeline.pairs import PairRegistrar, RegistrationTarget
from pca_synth.project.cache import StageCache, make_pair_key
from pca_synth.project.manifest import LearntState, Spacing, TemplateEntry
from pca_synth.project.project import REGISTRATIONS_TABLE, Project
from pca_synth.registration.quality import Quality, find_failures
from pca_synth.settings import Settings
from pca_synth.shape.appearance import AppearanceModel
from pca_synth.shape.fitting import fit_shape_model

# Nine in ten registrations of cardiac MR fail, at a median of about 0.4, yet such a population serves self-training.
MIN_MR_CORRELATION = 0.3


@dataclass(frozen=True)
class PairReport:
    template: str
    scan: str
    quality: Quality
    failure: str
    """Why the pair is excluded from the shape model and the votes, or empty."""


def compute_shape_settings_key(settings: Settings) -> str:
    return compute_content_key(asdict(settings.registration), settings.shape.variance, settings.shape.focus_mm)


def build_pair_reports(template: str, scans: list[str], qualities: list[Quality]) -> list[PairReport]:
    return [PairReport(template, *row) for row in zip(scans, qualities, find_failures(qualities), strict=True)]


def load_pair_reports(cache: StageCache, learnt: LearntState) -> list[PairReport]:
    return [
        report
        for entry in learnt.templates
        if entry.registration_key
        for report in build_pair_reports(
            entry.name,
            list(learnt.population),
            [cache.load_quality(make_pair_key(entry.registration_key, key)) for key in learnt.population.values()],
        )
    ]


def learn_cohorts(
    project: Project,
    cohorts: Cohorts,
    settings: Settings,
    device: str,
    with_shape_models: bool,
    is_reported: bool = True,
) -> tuple[LearntState, list[PairReport]]:
    """Computes only what the project's cache lacks. The state's `inputs_key` is left for the caller."""
    cache = StageCache(project, cohorts.modality)
    templates = _store_templates(cache, cohorts)
    spacings: list[Spacing] = [tuple(each.patient.spacing.round(4).tolist()) for each in cohorts.contoured]
    spacings += [scan.record.spacing for scan in cohorts.population]
    population = {scan.case.name: scan.key for scan in cohorts.population}
    learnt = LearntState("", None, tuple(cohorts.structures), cohorts.modality, tuple(templates), population, spacings)
    if not (with_shape_models and cohorts.population):
        return learnt, []

    registrar = PairRegistrar(cache, cohorts, settings.registration)
    registrar.register_scans(registrar.list_unregistered_scans(), device)
    reports_by_target = {
        target: build_pair_reports(
            target.template.case.name,
            [scan.case.name for scan in cohorts.population],
            [quality for scan in cohorts.population if (quality := registrar.find_quality(target, scan))],
        )
        for target in registrar.targets
    }
    reports = [report for target_reports in reports_by_target.values() for report in target_reports]
    if is_reported:
        _report_failures(project, reports, len(cohorts.population), cohorts.modality)
    failed_targets = {
        scan: [target for target in registrar.targets if reports_by_target[target][index].failure]
        for index, scan in enumerate(cohorts.population)
    }
    # A scan with real contours needs no pseudo-labels.
    template_keys = {entry.scan_key for entry in templates}
    voted_keys = registrar.fuse_missing_labels(
        {scan: targets for scan, targets in failed_targets.items() if scan.key not in template_keys}, device
    )

    def fit_template(pair: tuple[TemplateEntry, RegistrationTarget]) -> TemplateEntry:
        entry, target = pair
        scans = [scan for scan in cohorts.population if target not in failed_targets[scan]]
        shape_key = _fit_shape_models(cache, registrar, target, scans, settings) if scans else None
        return replace(
            entry, shape_key=shape_key, registration_key=target.key, region=tuple(map(tuple, target.region.tolist()))
        )

    templates = map_in_parallel(
        "Fitting shape models", fit_template, list(zip(templates, registrar.targets, strict=True))
    )
    shape_settings_key = compute_shape_settings_key(settings)
    return replace(
        learnt,
        templates=tuple(templates),
        shape_settings_key=shape_settings_key,
        voted_keys=tuple(voted_keys),
        registration_spacing=registrar.spacing,
        median_correlation=round(median(report.quality.correlation for report in reports), 2),
    ), reports


def _store_templates(cache: StageCache, cohorts: Cohorts) -> list[TemplateEntry]:
    entries, groups = [], dict[int, int]()
    for template in cohorts.contoured:
        case, regions = cohorts.stored_cases[template.key], template.annotated_regions
        key = compute_contours_key(template.contours, template.key)
        key = compute_contours_key(regions, key) if regions else key
        if not cache.find_result("templates", key):
            cache.save_template_contours(key, template.contours, regions)
        entries.append(
            TemplateEntry(case.name, case.id, template.key, key, groups.setdefault(case.patient_group, len(groups)))
        )
    return entries


def _report_failures(project: Project, reports: list[PairReport], scan_count: int, modality: Modality) -> None:
    table = project.path / REGISTRATIONS_TABLE
    rows = [(pair.template, pair.scan, *astuple(pair.quality), pair.failure) for pair in reports]
    output = OutputDirectory(project.path)
    output.remove_files([REGISTRATIONS_TABLE])
    with output.stage_files(on_conflict=OnConflict.DIVERT_FILE) as staging:
        write_table(staging / table.name, ("template", "scan", "correlation", "overlap", "folded", "failure"), rows)
    failed = [pair for pair in reports if pair.failure]
    is_related = modality == "MR" and max(pair.quality.correlation for pair in reports) >= MIN_MR_CORRELATION
    if len(failed) == len(reports) and not is_related:
        raise InputError(
            f"No scan of the population could be registered to the contoured cases; {table} says why. "
            "Check that they show the same part of the body, and that their orientation is stored correctly."
        )
    if failed:
        worst = ", ".join(f"{name} ({count})" for name, count in Counter(pair.scan for pair in failed).most_common(5))
        emit(
            "warning",
            f"{len(failed)} of {len(reports)} registrations failed and are excluded from the shape models and the "
            f"votes, most often those of {worst}. {table} lists them all.",
        )
    for name, count in Counter(pair.template for pair in failed).items():
        if count == scan_count:
            emit("warning", f"The contoured case {name} matches no scan of the population, and has no shape model.")
    emit("note", f"Shape models draw on {len(reports) - len(failed)} registrations.")


def _fit_shape_models(
    cache: StageCache,
    registrar: PairRegistrar,
    target: RegistrationTarget,
    scans: list[PopulationScan],
    settings: Settings,
) -> str:
    # In the keys' order, so that renaming a scan does not change the model.
    scan_keys, template = sorted(scan.key for scan in scans), target.template
    template_key = compute_contours_key(template.contours, template.key)
    key = compute_content_key(template_key, target.key, scan_keys, compute_shape_settings_key(settings))
    if not cache.find_result("shapes", key):
        pair_keys = [make_pair_key(target.key, scan_key) for scan_key in scan_keys]
        fields = map(cache.load_field, pair_keys)
        model = fit_shape_model(fields, registrar.get_field_grid(target), template.contours, settings.shape)
        cache.save_shape_models(
            key, model, AppearanceModel.from_differences(map(cache.load_difference, pair_keys), model.grid)
        )
    return key
