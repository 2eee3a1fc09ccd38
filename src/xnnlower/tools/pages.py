"""The reports' HTML pages."""


def page(template: str, **values: object) -> str:
    """One page that needs no other file and no network."""
    import jinja2  # Slow to import, and only this needs it.

    pages = jinja2.Environment(loader=jinja2.PackageLoader("xnnlower.tools", "."), autoescape=True)
    return pages.get_template(template).render(**values)
