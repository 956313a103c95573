"""Tells a user's request from small talk."""

import re
import unicodedata

_MAX_SMALL_TALK_CHARS = 120
# The words of greetings, of thanks, and of openings such as "I have a question".
_SMALL_TALK_BY_LANGUAGE = {
    "English": """hi hello hey hiya howdy yo greetings good morning afternoon evening day there all everyone again dear
        team support bot assistant agent friend folks guys how are is it going doing you your u today what whats s up
        sup hope well fine great anyone anybody someone here i im m am d ve need want would like wondering if have has
        had got a an some quick question questions problem issue help assist assistance can could me my name with
        something please pls thanks thank ok okay yes yeah sure sorry excuse to ask and nice meet start""",
    "Spanish": """hola buenos buenas buen dia dias tardes noches que tal como estas esta saludos gracias necesito ayuda
        tengo una pregunta consulta por favor puedes ayudarme todos""",
    "Portuguese": "ola oi bom boa tarde noite tudo bem vai voce obrigado obrigada preciso de ajuda tenho uma pergunta",
    "French": """bonjour bonsoir salut coucou ca va comment allez vous merci j ai besoin aide une question il plait
        tous madame monsieur""",
    "German": """hallo guten morgen tag abend servus moin grüß gott grüezi wie geht gehts es dir ihnen danke ich habe
        eine frage brauche hilfe bitte zusammen""",
    "Italian": "ciao salve buongiorno buonasera come stai grazie ho bisogno di aiuto domanda tutti",
    "Dutch": "hoi goedemorgen goedemiddag goedenavond goedendag dag hoe gaat het bedankt ik heb een vraag",
    "Nordic": "hej hejsan hei heisann god morgon moi terve hyvää huomenta päivää tack tak takk kiitos",
    "Polish": "cześć witam witaj dzień dobry wieczór siema dziękuję mam pytanie",
    "Czech": "ahoj dobrý den",
    "Romanian": "bună ziua seara",
    "Hungarian": "szia jó napot reggelt kívánok",
    "Turkish": "merhaba merhabalar selam günaydın iyi günler akşamlar nasılsın nasılsınız teşekkürler",
    "Russian": """привет здравствуйте здравствуй приветствую добрый доброе день утро вечер как дела спасибо у меня есть
        вопрос мне нужна помощь помогите пожалуйста""",
    "Ukrainian": "привіт вітаю добрий доброго дня ранку вечір дякую",
    "Greek": "γεια σου σας καλημέρα καλησπέρα",
    "Arabic": "مرحبا أهلا وسهلا هلا السلام سلام عليكم ورحمة الله وبركاته صباح مساء الخير كيف حالك الحال شكرا",
    "Persian": "درود وقت بخیر",
    "Hebrew": "שלום היי בוקר ערב טוב תודה",
    "Hindi": "नमस्ते नमस्कार हैलो हेलो हाय आप कैसे हैं हो धन्यवाद namaste",
    "Bengali and Tamil": "নমস্কার হ্যালো வணக்கம்",
    "Indonesian": "halo hai selamat pagi siang sore malam apa kabar terima kasih assalamualaikum",
    "Vietnamese": "xin chào bạn cảm ơn",
    "Filipino and Swahili": "kumusta kamusta po jambo hujambo habari",
    "Korean": "안녕 안녕하세요 안녕하십니까 여보세요 반갑습니다 감사합니다 질문이 있어요 있습니다 도와주세요",
}
# These languages put no spaces between words.
_UNSPACED_SMALL_TALK = """
    你好 您好 你们好 大家好 嗨 哈喽 哈囉 喂 早上好 上午好 中午好 下午好 晚上好 早安 午安 在吗 在嗎 在不在 有人吗 有人嗎
    请问 請問 谢谢 謝謝 好的 客服 我有个问题 我有一个问题 我需要帮助 吗 嗎 呀 啊
    こんにちは こんにちわ こんばんは おはよう ございます もしもし はじめまして すみません ありがとう
    よろしく お願いします お世話になります お世話になっております お疲れ様です 質問があります お元気ですか やあ
    สวัสดี ครับ ค่ะ คะ
"""
_NAME = re.compile(r"\b((?i:hi|hello|hey|hola|bonjour|hallo|ciao|name is|i['’]?m|i am))(?: [A-Z][a-z]+){1,2}\b")
_REPEATED_LETTER = re.compile(r"(.)\1+")
_WORD = re.compile(r"[^\W_]+")


def _simplify(text: str) -> str:
    """Drop case, accents and repeated letters, so that "Hiii" equals "hi"."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    unaccented = "".join(letter for letter in letters if not unicodedata.category(letter).startswith("M"))
    return _REPEATED_LETTER.sub(r"\1", unaccented)


_SMALL_TALK_WORDS = frozenset(_simplify(" ".join(_SMALL_TALK_BY_LANGUAGE.values())).split())
_UNSPACED_PHRASE = re.compile("|".join(sorted(_simplify(_UNSPACED_SMALL_TALK).split(), key=len, reverse=True)))


def is_small_talk(text: str) -> bool:
    """Whether a message says nothing about what the user wants, as a greeting does not."""
    if len(text) > _MAX_SMALL_TALK_CHARS:
        return False
    text = _simplify(_NAME.sub(r"\1", text))
    return _SMALL_TALK_WORDS.issuperset(_WORD.findall(_UNSPACED_PHRASE.sub(" ", text)))
