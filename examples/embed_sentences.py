"""Exports all-MiniLM-L6-v2, and tells how close some sentences are to a question."""

from xnnlower import tools

SENTENCES = ["Where does the cat sleep?", "The kitten naps on the sofa.", "Interest rates rose again."]

tools.export("sentence-transformers/all-MiniLM-L6-v2", "minilm.pte", progress=print)
answers = tools.predict("minilm.pte", SENTENCES).answers
for sentence, answer in zip(SENTENCES, answers, strict=True):
    print(f"{answer.cosine(answers[0]):5.2f}  {sentence}")
