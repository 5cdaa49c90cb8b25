import pytest

from yafsdp.training.credentials import without_password, without_secrets_of


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://me:hunter2@db/x", "postgresql://***@db/x"),
        ("postgresql://me:hun/ter2@db/x", "postgresql://***@db/x"),
        ("mysql+pymysql://me:hun@t?e#r 2@db:3306/x", "mysql+pymysql://***@db:3306/x"),
        ("postgresql://db/x?user=me&password=hunter2", "postgresql://db/x?user=me&password=***"),
        (
            "postgresql://db/x?sslPassword=hun&ter2&port=1",
            "postgresql://db/x?sslPassword=***&port=1",
        ),
        ("postgresql://db/x?password=hun@ter2", "postgresql://db/x?password=***"),
        ("postgresql://me:hun?key=ter2@db/x", "postgresql://***"),
        ("https://host/?access_token=hunter2", "https://host/?access_token=***"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2", "mssql+pyodbc:///?odbc_connect=***"),
        ("http://mlflow:5000", "http://mlflow:5000"),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
    ],
)
def test_no_part_of_a_password_is_shown(uri, shown):
    assert without_password(uri) == shown
    if " " not in uri:
        assert without_password(f"at {uri} by a@b") == f"at {shown} by a@b"


def test_a_piece_that_an_error_quotes_is_hidden():
    error = "invalid literal for int() with base 10: 'hun'"
    assert without_secrets_of("postgresql://me:hun/ter2@db/x", error).endswith("10: '***'")
