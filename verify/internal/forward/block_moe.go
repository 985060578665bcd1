package forward

import (
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

func init() {
	kinds[model.MoEBlock] = kind{pair: (*pass).moe, inputs: moeInputs, activations: moeActivations}
}

// moeBlock is one side's MoE block, ready to run: first route, then dispatch, then its experts, then combine.
type moeBlock struct {
	*side
	model.MoE
	view          block
	router        *stack
	selectionBias []float32
	hash          hashTable
	sandwich      sandwich
	shared        computation
	sharedScale   *stack
	function      kernels.Activation
	// latentDown and latentUp are nil unless the experts are latent.
	latentDown, latentUp *stack
}

// moe queues the weights that come before the experts.
func (s *side) moe(view block) *moeBlock {
	spec, own := view.settings().MoE, view.Ranks[0]
	m := &moeBlock{side: s, MoE: spec, view: view, function: s.activation(spec.Activation)}
	m.router = s.projection(own, model.RouterWeight, model.RouterBias, m.routed(), s.spec.Hidden)
	m.selectionBias = s.optional(own[model.SelectionBias], model.SelectionBias, m.routed())
	if m.hash = m.readHashTable(); spec.Router.SqrtSoftplus || spec.Activation.Kind == model.LimitedSwiGLU {
		s.sparse()
	}
	if spec.Latent > 0 {
		m.latentDown = s.projection(own, model.LatentDown, "", spec.Latent, s.spec.Hidden)
	}
	m.sandwich = m.readSandwich()
	for _, rank := range view.Experts {
		m.checkRank(rank)
	}
	return m
}

// queueRest queues the weights that come after the experts.
func (m *moeBlock) queueRest() {
	own := m.view.Ranks[0]
	if m.Latent > 0 {
		m.latentUp = m.projection(own, model.LatentUp, "", m.spec.Hidden, m.Latent)
	}
	m.shared = m.mlp(m.view.Shared, m.activation(m.SharedActivation()))
	if m.SharedScale && len(m.view.Shared) > 0 {
		m.sharedScale = m.projection(own, model.SharedScale, "", 1, m.spec.Hidden)
	}
}

// routed counts the rows of the router.
func (m *moeBlock) routed() int { return m.Experts + m.ZeroExperts }

// moeRun is a block at work on some tokens.
type moeRun struct {
	*moeBlock
	x, logits matrix
	// unrouted counts the first tokens, which the router does not score. Their experts are forced and weigh 1.
	unrouted int
	rule     kernels.Router
	routing  kernels.Routing
	// scores and choice are the router's, on the host. The choice may be changed before dispatch.
	scores table
	choice []int

	// gathered has the experts' inputs, sorted their outputs, unweighted, and rows the place in both of each
	// token's choices. Expert e has rows [bounds[e], bounds[e+1]), padding included.
	gathered, sorted, rows matrix
	bounds                 []int
	sharedOutput, output   matrix
	// recorded is what a recording has: the output, or with sandwich norms that of the routed experts before theirs.
	recorded matrix
}

func (m *moeBlock) route(x matrix, unrouted int) *moeRun {
	spec := m.Router
	r := &moeRun{moeBlock: m, x: x, unrouted: unrouted}
	r.logits = m.router.product(m.normedBy(model.RouterNorm, r.routedRows(x)))
	r.rule = kernels.Router{
		Sigmoid: spec.Sigmoid, SqrtSoftplus: spec.SqrtSoftplus, SelectionBias: m.uploadRow(m.selectionBias), Groups: spec.Groups, TopGroups: spec.TopGroups,
		Renormalise: spec.Renormalise, Scale: float32(spec.Scale),
		// Large logits tie after the sigmoid, so choose before it where that is the same function.
		ChooseFirst: spec.Sigmoid && m.selectionBias == nil && spec.Groups == 0,
	}
	r.routing = kernels.Routing{Scores: m.matrix(r.logits.Rows, m.routed()), Experts: m.matrix(x.Rows, spec.TopK), Weights: m.matrix(x.Rows, spec.TopK)}
	m.Upload(r.routing.Weights.RowRange(0, unrouted), slices.Repeat([]float32{1}, unrouted*spec.TopK))
	r.score()
	r.scores, r.choice = m.download(r.routing.Scores), recording.Integers(m.download(r.routing.Experts).Values)
	if spec.GroupsByBest {
		r.chooseByBest()
	}
	if r.rule.ChooseFirst {
		for i, logit := range r.scores.Values {
			r.scores.Values[i] = float32(1 / (1 + math.Exp(-float64(logit))))
		}
	}
	return r
}

// routedRows leaves the unrouted tokens out of a matrix that has a row for each token.
func (r *moeRun) routedRows(m matrix) matrix { return m.RowRange(r.unrouted, m.Rows-r.unrouted) }

func (r *moeRun) score() {
	r.Route(kernels.Routing{Scores: r.routing.Scores, Experts: r.routedRows(r.routing.Experts), Weights: r.routedRows(r.routing.Weights)}, r.logits, r.rule)
}

// chosen returns a token's experts, as a part of choice.
func (r *moeRun) chosen(token int) []int { return r.choice[token*r.Router.TopK:][:r.Router.TopK] }

// dispatch sends the tokens to the chosen experts, and through the zero experts.
func (r *moeRun) dispatch() {
	r.Upload(r.routing.Experts, recording.Floats(r.choice))
	r.rule.Given = true
	r.score()
	r.sort()
	rows, cols := r.bounds[r.routed()], r.ExpertInput(r.x.Cols)
	r.gathered, r.sorted = r.matrix(rows, cols), r.matrix(rows, cols)

	defer r.scope()()
	input := r.normedBy(model.MLPNorm, r.x)
	if r.Latent > 0 {
		input = r.latentDown.product(r.x)
	}
	r.Gather(r.gathered, input, r.rows, r.weightsIf(r.Router.ScaleInput))
	for _, rank := range r.view.Experts {
		if rank.Zeros > 0 {
			x, y := r.rowsOf(rank.FirstZero, rank.Zeros)
			r.Add(y, x, 1)
		}
	}
}

func (r *moeRun) weightsIf(applied bool) matrix {
	if applied {
		return r.routing.Weights
	}
	return matrix{}
}

// combine weighs the experts' outputs, and adds the shared experts'.
func (r *moeRun) combine() {
	tokens, hidden := r.x.Rows, r.x.Cols
	r.sharedOutput, r.output = r.matrix(tokens-r.unrouted, hidden), r.matrix(tokens, hidden)
	if r.recorded = r.output; r.sandwich != nil {
		r.recorded = r.matrix(tokens, hidden)
	}

	defer r.scope()()
	combined := r.recorded
	if r.Latent > 0 {
		combined = r.matrix(tokens, r.Latent)
	}
	r.scaleExperts(r.bounds)
	r.Scatter(combined, r.sorted, r.rows, r.weightsIf(!r.Router.ScaleInput))
	if r.Latent > 0 {
		r.latentUp.addProduct(r.output, combined, matrix{})
	}
	if r.sandwich != nil {
		r.Add(r.output, r.normedBy(model.PostRoutedNorm, r.recorded), 1)
	}

	r.shared(r.sharedOutput, r.normedBy(model.SharedNorm, r.routedRows(r.x)))
	if r.sharedScale != nil {
		scale := r.sharedScale.product(r.routedRows(r.x))
		r.Activate(scale, scale, matrix{}, kernels.Activation{Kind: kernels.Sigmoid})
		r.ScaleRows(r.sharedOutput, scale)
	}
	r.Add(r.routedRows(r.output), r.normedBy(model.PostSharedNorm, r.sharedOutput), 1)
}

// sort orders the tokens' choices by expert.
func (r *moeRun) sort() {
	d := kernels.Dispatch{Rows: r.matrix(r.x.Rows, r.Router.TopK), Offsets: r.matrix(1, r.routed()+1)}
	r.Sort(d, r.routing.Experts)
	bounds, bin := recording.Integers(r.download(d.Offsets).Values), r.view.Bin
	if r.rows, r.bounds = d.Rows, bounds; bin <= 1 || r.loader.Err() != nil {
		return
	}
	r.bounds = make([]int, len(bounds))
	for e := range r.routed() {
		r.bounds[e+1] = r.bounds[e] + arith.CeilDiv(bounds[e+1]-bounds[e], bin)*bin
	}
	rows := r.download(d.Rows).Values
	for i, e := range r.choice {
		rows[i] += float32(r.bounds[e] - bounds[e])
	}
	r.Upload(d.Rows, rows)
}

// slotOutput returns, for each of the first tokens, the unweighted output of its expert in one slot.
func (r *moeRun) slotOutput(slot, tokens int) matrix {
	output := r.matrix(tokens, r.sorted.Cols)
	r.Scatter(output, r.sorted, r.rows.RowRange(0, tokens).ColRange(slot, 1), matrix{})
	return output
}

func moeInputs(b block) []located {
	all := []located{routerInputs(b), sharedInputs(b)}
	for e := range b.settings().MoE.Experts {
		all = append(all, expertInputs(b, e))
	}
	return all
}

func routerInputs(b block) located {
	in := diagnose.Inputs{Settings: b.settings().MoE.Router}
	for _, role := range []model.Role{model.RouterWeight, model.RouterBias, model.SelectionBias} {
		in.Add(diagnose.StageRouter, role, b.Ranks[0][role])
	}
	in.Add(diagnose.StageCombine, model.LatentUp, b.Ranks[0][model.LatentUp])
	b.addSandwichInputs(&in, diagnose.StageRouter, model.RouterNorm)
	b.addSandwichInputs(&in, diagnose.StageCombine, model.PostRoutedNorm, model.PostSharedNorm, model.PostMLPNorm, model.LayerScale)
	return located{b.place(outcome.Router), in}
}

func sharedInputs(b block) located {
	in := mlpInputs(b.Shared)
	in.Add(diagnose.StageCombine, model.SharedScale, b.Ranks[0][model.SharedScale])
	b.addSandwichInputs(&in, diagnose.StageNorm, model.SharedNorm)
	return located{b.place(outcome.SharedExpert), in}
}

func expertInputs(b block, expert int) located {
	in := located{b.place(outcome.MoE), mlpInputs(b.Expert(expert))}
	in.Add(diagnose.StageFirstGEMM, model.LatentDown, b.Ranks[0][model.LatentDown])
	in.place.Expert, in.Settings = &expert, b.settings().MoE.Activation
	b.addSandwichInputs(&in.Inputs, diagnose.StageNorm, model.MLPNorm)
	b.addSandwichInputs(&in.Inputs, diagnose.StageCombine, model.ExpertScale)
	return in
}

func moeActivations(o *Options, w Workload, layer int) int {
	spec, sides := o.A.Model.Spec, len(o.Subjects())
	moe := spec.Layer(layer).MoE
	tokens, forced := w.Tokens*sides+o.recordedMoE(layer).Input.Rows(), w.perExpert*moe.Experts
	// Each side's router has logits, scores, and a copy of those on the host.
	scores := 3 * sides * (tokens + min(routedForced, forced)) * moe.Experts
	// Each choice has rows of input and output on each side that takes it, and rows of gate and up. B takes A's tokens too.
	choices := tokens*moe.Router.TopK + forced
	taken := sides*choices - (sides-1)*w.Tokens*moe.Router.TopK
	return scores + 2*(taken*moe.ExpertInput(spec.Hidden)+choices*moe.Width)
}
