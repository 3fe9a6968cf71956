"""The Korean words in the names of secrets, as the English ones that `detection` has rules for."""

import re

# The last noun of a compound says what it is, so `암호화폐` (cryptocurrency) names no password.
_ENDINGS = {
    "password": "비밀_?번호|패스_?워드|암호|비번",
    "secret": "시크릿",
    "api_key": "(?:인증|서비스|비밀|시크릿|접근|액세스|엑세스|개인|암호|암호화|라이선스)_?키",
    "access_token": "(?:인증|접근|액세스|엑세스|봇|갱신|리프레시)_?토큰",
    "pad_token": "(?:패딩|시작|끝|종료|특수|구분|마스크|정렬|캐시)_?(?:토큰|키)",
    "token": "토큰",
    "key": "키",
    "login": "(?:로그인|계정|인증)(?:_?정보)?",
    "name": "파일|경로|폴더|이름|변수|컬럼|열|필드|길이|크기|종류|패턴|안내|문구|메시지|주소",
}
_PATTERNS = {english: re.compile(f"(?:{korean})값?(?![가-힣])") for english, korean in _ENDINGS.items()}


def in_english(name: str) -> str:
    """Return `db_password` for `db_비밀번호`. Other words that are not in ASCII are dropped."""
    if name.isascii():
        return name
    for english, pattern in _PATTERNS.items():
        name = pattern.sub(f"_{english}_", name)
    return "_".join(re.findall(r"[a-z0-9]+", name))
