package kernels

// Scanner is a Device that can run recurrent mixers, such as a delta net or Mamba-2, and that knows SquaredReLU.
// The rules of Device hold.
// Rows are sequences of equal length, laid one after another.
type Scanner interface {
	// Convolve sets dst to the SiLU of a causal depthwise convolution of x. weight is [x.Cols, taps], and its last
	// column multiplies the token itself. bias [1, x.Cols] is optional. Each sequence has length tokens.
	Convolve(dst, x, weight, bias Matrix, length int)
	// Scan runs a recurrence into dst, which has V's count of heads and its width.
	Scan(dst Heads, r Recurrence)
}

// Recurrence describes a state S [K.Width, V.Width] for each value head, which is zero at the start of each
// sequence. With dt = softplus(step + stepBias), and ' for the transpose, each token does
//
//	S *= exp(-exp(logRate) * dt)
//	S += k (sigmoid(beta) * (v - S'k))'   with Beta: the gated delta rule
//	S += k (dt * v)'                      without: Mamba-2, whose C, B and x are q, k and v
//	output S'q + skip * v
type Recurrence struct {
	// Value head h uses query and key head h / (V.Count / K.Count).
	Q, K, V Heads
	// Step and Beta are [rows, V.Count]. Beta is optional.
	Step, Beta Matrix
	// StepBias, LogRate and Skip are [1, V.Count]. Skip is optional.
	StepBias, LogRate, Skip Matrix
	// Length is the number of tokens in each sequence.
	Length int
}
