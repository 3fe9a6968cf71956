"""Where the password is in a database's connection string, or in an address that is not percent-encoded."""

import re

# A comma or a bracket before the key shows a call in source code, such as `connect(host=host, user=user)`.
_OTHER_KEY = re.compile(
    r"""(?ix) jdbc: | (?:^[; ]|['"];)\w+= | (?<![\w(,.-])(?<!,\ )
    (?:driver|server|dsn|data\ source|database|dbname|host|hostaddr|port|sslmode|uid|user|user\ id|username
      |accountname|endpoint)\ ?="""
)
# A quote that closes the text around the connection string is no part of the password.
_SIGN = r"""\\[^'"\n] | ['"](?=\w)"""
_QUOTED = r"""'(?:\\.|''|[^'\\\n])+'(?!\w) | "(?:""|[^"\\\n])+"(?=;|$)"""
_WITH_SEMICOLONS = re.compile(  # ODBC, ADO.NET, JDBC and Azure
    rf"""(?ix) (?P<key> (?:;\ ?|(?:^|(?<=['"]))(?=[^\s;]*;))
      (?:pwd|password|accountkey|sharedaccesskey)\ ?=\ ?)
    (?P<password> \{{(?:[^}}\n]|\}}\}})*\}} | {_QUOTED} | (?:[^;'"\\\n]|{_SIGN})+ )"""
)
_WITH_SPACES = re.compile(  # libpq
    rf"""(?x) (?P<key> (?<![^\s'"])(?<!,\ ) (?:ssl)?password\ ?=\ ?)
    (?P<password> {_QUOTED} | (?!\w+=\S)(?:[^\s'"\\]|{_SIGN})+ )"""
)
_ORACLE = re.compile(r"(?P<key>jdbc:oracle:\w+:\w+/)(?P<password>[^\s@]+)(?=@)")
_TEMPLATE = re.compile(r"\{[A-Za-z_.\[\]]*\d?\}|\$\{.*\}|\$[A-Za-z_]+|%(?:\(\w+\))?s|<.*>|\*+")

# How the schemes of databases and their drivers end. The path of such an address holds no @.
_DATABASES = (
    *("sql", "postgres", "psycopg", "psycopg2", "asyncpg", "mysqldb", "connector", "mariadb", "odbc"),
    *("oracle", "oracledb", "mongodb", "srv", "redis", "rediss", "amqp", "amqps"),
)
_AFTER_A_DATABASE = "|".join(f"(?<={scheme}://)" for scheme in _DATABASES)
# A user, a password and their @, where the password could pass for a port, a host or the end of the address.
ODD_USER_INFO = re.compile(
    rf"""(?<=://)(?:
        (?:{_AFTER_A_DATABASE}) [^\s/?\#:\[]*: (?:(?!://|[?&;]\w+=)[^\s",]){{1,200}}
        @(?![^\s?]*@)(?![^\s/]*\?)
        # What follows the colon is no port, so the spaces are a password's.
      | [\w.@+-]+: (?!\d+\W|[A-Z_]+\W)\w[^\s@'"]{{0,80}} (?:\ (?:(?!://)[^\s@'"]){{1,80}}){{1,5}} @(?=[\w\[])
    )""",
    re.VERBOSE,
)


def replace_passwords(text: str, replacement: str) -> str:
    """Return the text with `replacement` in place of the password of each connection string in it."""
    if not _OTHER_KEY.search(text):
        return text

    def replaced(pair: re.Match[str]) -> str:
        password = pair["password"].strip("'\"")
        if password.startswith(replacement) or _TEMPLATE.fullmatch(password):
            return pair[0]
        return pair["key"] + replacement

    for pattern in (_WITH_SEMICOLONS, _WITH_SPACES, _ORACLE):
        text = pattern.sub(replaced, text)
    return text
