def with_unit(options):
    """The options of a private job, with one row a person unless they name a person."""
    return {"one_row_per_person": not options.get("person")} | options
