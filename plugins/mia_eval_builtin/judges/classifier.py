from pydantic import Field, PositiveInt

from mia_eval.sdk import Judge, JudgeContext, JudgePlugin


class EvaluationModel(JudgePlugin):
    """The papers' evaluation model: a second classifier of the same classes, with another architecture.

    It has seen the private images, so it can reward their backgrounds and lighting as well as their faces.
    """

    name = "classifier"

    weights: str | None = Field(None, description="A model file. By default one is trained on the private images.")
    arch: str = Field("regnet_x_400mf", description="The torchvision architecture to train.")
    epochs: PositiveInt = Field(40, description="Epochs to train.")

    def load(self, context: JudgeContext) -> Judge:
        model, weights = context.second_model(self.weights, self.arch, self.epochs)
        return Judge(lambda images: model.read(images)[0][0].flatten(1), model.preprocessing.side, weights, model)
