"""The stored generator format, mapped explicitly so that no class or field name is part of it.

Never change a tag or a key. After a rename, write the key as `key:field`.
"""

# Each stored tag, with its class and its keys.
CLASSES = {
    "source": (
        "release.serialization.StoredGenerator",
        "generator rows readings:column_formats person",
    ),
    "database": (
        "release.serialization.StoredDatabase",
        "generator people rows_per_person column_formats",
    ),
    "database_generator": (
        "synthesis.database.generator.DatabaseGenerator",
        "model rules public key_distributions distinct_fractions",
    ),
    "key_distribution": ("synthesis.database.lookups.KeyDistribution", "groups weights"),
    "database_rules": ("spec.table_rules.DatabaseRules", "layout tables"),
    "table_rules": ("spec.table_rules.TableRules", "checks derived aggregates"),
    "child_aggregate": ("spec.table_rules.ChildAggregate", "function table sql"),
    "database_layout": ("spec.layout.DatabaseLayout", "person tables public_tables"),
    "table_layout": (
        "spec.layout.TableLayout",
        "name source_columns columns keys parent link is_shared time lookups aliases",
    ),
    "public_lookup": ("spec.layout.Lookup", "column table key attributes"),
    "reading": (
        "spec.column_formats.ColumnFormat",
        "kind decimals decimal_mark order spelling:date_format grain:resolution",
    ),
    "categories": (
        "spec.encodings.Categories",
        "name reading:column_format values has_other has_missing",
    ),
    "bins": (
        "spec.encodings.Bins",
        "name reading:column_format lows highs shares levels has_missing",
    ),
    "storage": ("spec.column_formats.StorageType", "name parameters"),
    "heaping": ("spec.patterns.Heaping", "multiples offsets weights"),
    "weekly_cycle": ("spec.patterns.WeeklyCycle", "weights step"),
    "table": ("synthesis.marginal.generator.TableGenerator", "codings:encodings links"),
    "link": ("synthesis.marginal.chain.ConditionalDistribution", "column factors"),
    "linear": ("synthesis.marginal.chain.LinearTerm", "parents scores loadings"),
    "factor": ("synthesis.marginal.chain.Factor", "parents merges table"),
    "panel": (
        "synthesis.panel.generator.PanelGenerator",
        "calendar:columns links fixed traits rows_a_person:rows_per_person appeal:period_logits "
        "eras:period_groups series:varying process",
    ),
    "series": (
        "synthesis.relational.latent.VaryingColumn",
        "coding:encoding link mean spread:stddev reach:max_score upper:level_values "
        "lean:length_effect trend",
    ),
    "process": ("synthesis.relational.latent.LatentProcess", "between within lagged"),
    "calendar": (
        "synthesis.panel.timeline.PanelColumns",
        "columns:names person time reading:column_format times",
    ),
    "table_tree": ("synthesis.relational.generator.TableTree", "tables"),
    "table_node": ("synthesis.relational.generator.TableNode", "name parent columns model copies"),
    "log": (
        "synthesis.relational.generator.LogGenerator",
        "columns person people rows rows_per_person",
    ),
    "child_table": (
        "synthesis.relational.table.TableModel",
        "ancestors fixed links events clock varying process differenced group_relations "
        "row_relations",
    ),
    "events": (
        "synthesis.relational.events.EventModel",
        "encoding states transitions occurrences factors",
    ),
    "clock": (
        "synthesis.relational.clock.Clock",
        "encoding calendar start start_unit opening closing gaps max_step event_column factors "
        "pace_logits change_logits cycles type_groups",
    ),
    "clock_calendar": ("synthesis.relational.clock.Calendar", "column_format low high cell_size"),
    "differenced": (
        "synthesis.relational.differences.DifferencedColumn",
        "name column_format is_relative low high",
    ),
    "anchor": ("synthesis.relational.clock.Anchor", "column unit"),
    "ruled": (
        "synthesis.postprocessing.constraints.ConstrainedGenerator",
        "base checks derived columns person time",
    ),
    "relations": ("synthesis.relations.generator.RelationGenerator", "base relations columns"),
    "formula_relation": (
        "synthesis.relations.formula.FormulaRelation",
        "encoding arithmetic is_exact has_residual missing_share undefined_shares level_shares "
        "low high",
    ),
    "arithmetic": ("synthesis.relations.formula.Arithmetic", "constant factors addends"),
    "formula_term": ("synthesis.relations.formula.FormulaTerm", "column scale shift is_divisor"),
    "lookup_relation": (
        "synthesis.relations.lookup.LookupRelation",
        "encoding parent edges keys levels weights parent_shares",
    ),
    "tie_relation": ("synthesis.relations.tie.TieRelation", "column parent share"),
    "cluster_relation": (
        "synthesis.relations.cluster.ClusterRelation",
        "columns column_formats bounds limits",
    ),
    "date_part": ("synthesis.relations.date_part.DatePart", "name column_format part"),
    "pair_relation": ("synthesis.relations.pair.PairRelation", "condition column exception_share"),
    "order_condition": ("synthesis.relations.pair.OrderCondition", "first second is_strict"),
    "implication_condition": (
        "synthesis.relations.pair.ImplicationCondition",
        "first first_level second second_level is_mutual",
    ),
    "derived": ("spec.rules.DerivedColumn", "name sql kind decimals"),
    "balanced": (
        "synthesis.postprocessing.entropy_balancing.EntropyBalancedGenerator",
        "base treatment goals:targets",
    ),
    "goal": (
        "synthesis.postprocessing.entropy_balancing.MomentTarget",
        "arm column level mean needs:prerequisites decimals most:max_value",
    ),
    "table_gan": ("synthesis.gan.generator.TableGan", "codings:encodings forger:network"),
    "panel_gan": (
        "synthesis.gan.generator.PanelGan",
        "calendar:columns codings:encodings forger:network",
    ),
    "forger": ("synthesis.gan.generator.GeneratorNetwork", "layout weights bias"),
    "gan_column": ("synthesis.gan.layout.ColumnFeatures", "shares features is_fixed"),
    "gan_layout": ("synthesis.gan.layout.ExampleLayout", "columns architecture presence"),
    "gan_config": (
        "synthesis.gan.layout.GeneratorConfig",
        "dense_stages conv_stages person_noise_size period_noise_size time_feature_count gain_rate "
        "max_logit negative_slope bias_input stddev_floor",
    ),
    "steered": (
        "synthesis.postprocessing.calibration.CalibratedGenerator",
        "base steering:calibration",
    ),
    "steering": ("synthesis.postprocessing.calibration.Calibration", "model within outcome person"),
    "model": (
        "regression.model.Model",
        "formula columns variables family effects positive coefficients covariance alpha rows "
        "notes",
    ),
    "coefficient": (
        "regression.model.Coefficient",
        "term estimate low high std_error privacy_error",
    ),
    "variable": (
        "regression.variables.ModelVariable",
        "name reading:column_format levels has_other low high",
    ),
}
# Keys that version 2 added. Their fields have defaults that give the behaviour of version 1.
ADDED_KEYS = {
    "link": "linear",
    "panel": "differenced",
    "series": "momentum drift is_unique",
    "gan_layout": "config",
    "reading": "month_names literals multiple storage",
    "bins": "pattern",
    "model": "rows_left_out",
}
# The values of added keys in files that lack them, where today's defaults are free to change.
PINNED_VALUES = {
    "gan_layout": {
        "config": {
            "class": "gan_config",
            "dense_stages": [[1, 1, 96], [3, 1, 96]],
            "conv_stages": [[1, 1, 4], [7, 3, 6], [3, 3, 8]],
            "person_noise_size": 24,
            "period_noise_size": 6,
            "time_feature_count": 4,
            "gain_rate": 0.5,
            "max_logit": 120.0,
            "negative_slope": 0.2,
            "bias_input": 0.3,
            "stddev_floor": 0.1,
        }
    }
}


def get_fields(tag: str) -> dict[str, str]:
    """The field that each stored key of a class stands for."""
    entries = f"{CLASSES[tag][1]} {ADDED_KEYS.get(tag, '')}".split()
    return {entry.partition(":")[0]: entry.rpartition(":")[2] for entry in entries}
