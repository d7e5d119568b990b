// The run as a conversation, a page of steps at a time, with each thing said once.
"use strict";

const conversation = (() => {
  const box = $("#conversation");
  let [start, stop] = [0, 0];
  let latest = 0;

  function stepNode(detail) {
    const step = run.steps[detail.step];
    const isShownByItsTool = (part) =>
      part.type === "result" && part.id && run.steps.some((other) => other.call_id === part.id && other.step < step.step);
    const isKnown = (message) => message.is_echo || message.parts.every(isShownByItsTool);
    const node = el("article", { className: `turn ${kindOf(step)}${step.within === null ? "" : " within"}`, id: `turn-${step.step}` },
      el("header", {}, el("span", "n", `${step.step}`), el("i", "dot"), el("b", {}, step.title), tagNodes(step.step),
        el("span", "faint push", [step.duration, step.cost].filter(Boolean).join(" · "))),
      step.kind === "llm" && [requestNodes(detail, isKnown), answerNodes(detail)],
      detail.values.map(([title, value]) => el("div", "message", el("div", "role", title), el("div", "parts", valueNode(value)))),
      errorNode(detail));
    node.addEventListener("click", () => step.step !== current && select(step.step, { scroll: false }));
    return node;
  }

  function moreButton(isEarlier) {
    if (isEarlier ? start === 0 : stop >= run.steps.length) return null;
    const button = el("button", "more", isEarlier ? "Show earlier steps" : "Show later steps");
    button.onclick = async () => {
      button.disabled = true;
      const page = await loadPage(isEarlier ? start - 1 : stop).catch((error) => button.replaceWith(problemNode(error)));
      if (!button.isConnected) return;
      if (isEarlier) start -= page.length;
      else stop += page.length;
      const [nodes, next] = [page.map(stepNode), moreButton(isEarlier)];
      button.replaceWith(...(isEarlier ? [next, ...nodes] : [...nodes, next]).filter(Boolean));
    };
    return button;
  }

  return {
    reset() {
      [start, stop] = [0, 0];
    },
    async show(step, scroll) {
      const [ticket, wanted] = [++latest, step ?? 0];
      if (!run.steps.length) return fill(box, el("p", "foot", "No calls were recorded."));
      if (wanted < start || wanted >= stop) {
        const page = await loadPage(wanted).catch((error) => void fill(box, problemNode(error)));
        if (!page || ticket !== latest) return;
        [start, stop] = [pageStart(wanted), pageStart(wanted) + page.length];
        fill(box, moreButton(true), page.map(stepNode), moreButton(false));
      }
      for (const turn of box.querySelectorAll(".turn")) turn.ariaCurrent = turn.id === `turn-${step}` ? "step" : null;
      if (scroll) $(`#turn-${wanted}`).scrollIntoView({ block: "nearest" });
    },
  };
})();
