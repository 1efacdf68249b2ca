"""DSPy's quick-start to the letter: one model for the whole process."""

import dspy


def solve(task, llm):
    dspy.configure(lm=dspy.LM(f"openai/{llm.model}", api_base=llm.base_url, api_key=llm.api_key))
    return float(dspy.Predict("question -> answer")(question=task["question"]).answer == task["answer"]), "Wrong."
