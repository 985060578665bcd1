package forward

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/recording"

	"github.com/moeckpt/moeckpt/shard"
)

// hashTable is the experts of each token of the vocabulary, in a layer that routes by token.
type hashTable struct {
	table
	stored rankview.Weight
}

func (m *moeBlock) readHashTable() (h hashTable) {
	if !m.Router.Hashed {
		return h
	}
	w := m.view.Ranks[0][model.HashTable].Narrow(0, 0, m.spec.Vocab)
	if w.Err() != nil || w.Absent() || w.Len(1) != m.Router.TopK {
		m.fits(w, model.HashTable, m.spec.Vocab, m.Router.TopK)
		return h
	}
	block, err := shard.Load(w, w.DType())
	if h.stored = w; err == nil {
		h.table, err = recording.TableOf(block)
	}
	if err != nil {
		m.failf("%v: %w", w, err)
	} else if i := slices.IndexFunc(h.Values, m.isNoExpert); i >= 0 {
		m.failf("%v sends token %d to expert %v; there are %d", w, i/h.Cols, h.Values[i], m.Experts)
	}
	return h
}

// routeByToken gives the rows after the forced ones the experts that the hash table has for their tokens.
func (m *moePair) routeByToken(r *moeRun) {
	if !r.Router.Hashed || m.loader.Err() != nil {
		return
	}
	recorded, choice := m.record.Input.Rows(), m.record.Choice
	for row := m.forced; row < r.x.Rows; row++ {
		t, experts := row-m.forced, r.hash.Row(0)
		switch streamed := (row - m.streamStart) % m.Tokens; {
		case t >= recorded && m.Logits:
			experts = r.hash.Row(m.ids[streamed])
		case t >= recorded: // noise, which stands for no token
			experts = r.hash.Row(streamed * m.vocabulary() / m.Tokens)
		case len(m.Expect.IDs) == recorded && m.Expect.IDs[t] >= 0 && m.Expect.IDs[t] < m.vocabulary():
			experts = r.hash.Row(m.Expect.IDs[t])
		case choice.Rows() == recorded && choice.Cols == len(experts) && !slices.ContainsFunc(choice.Row(t), r.isNoExpert):
			experts = choice.Row(t)
		default:
			r.failf("layer %d routes by token, so %s needs input_ids or topk_ids for each row of its moe.input", m.layer.Layer, m.Expect.Path)
			return
		}
		copy(r.chosen(row), recording.Integers(experts))
	}
}

func (m *moeBlock) isNoExpert(e float32) bool { return !(e >= 0 && e < float32(m.Experts)) }

// judgeHashTables compares the experts of every token, since the input has few of them. It reports whether they agree.
func (m *moePair) judgeHashTables(a, b *moeRun) bool {
	if !a.Router.Hashed || !b.Router.Hashed || m.AllowRerouting {
		return true
	}
	var differing []int
	for token := range m.vocabulary() {
		if !sameSet(recording.Integers(a.hash.Row(token)), recording.Integers(b.hash.Row(token))) {
			differing = append(differing, token)
		}
	}
	if len(differing) > 0 {
		place := m.place.Saying("the hash table gives %s other experts: %s", display.Count(len(differing), "token"), lists.Abridged(differing))
		place.Stage = diagnose.StageRouter
		m.Log.Add(place.At(rankview.Views(b.hash.stored)))
	}
	return len(differing) == 0
}
