package run

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moeckpt/moeckpt/internal/errkind"
)

// journalVersion covers run.json and part-I.json. Bump it when the cutting of a plan into jobs changes.
// Version 1 has no Sample, Inputs or Sums.
const journalVersion = 2

// identity is run.json: what all parts of a run, and each resumption of it, must agree on.
type identity struct {
	Version int `json:"format_version"`
	// Source and Plan are digests of the source's files and of what is to be written.
	Source string `json:"source"`
	Plan   string `json:"plan"`
	// Sample is a digest of a few stretches of the source's contents.
	Sample    string `json:"sample"`
	Parts     int    `json:"parts"`
	FirstTask int    `json:"first_task,omitempty"`
	// BandBytes fixes the jobs, so that a resumed run may have other limits.
	BandBytes int `json:"band_bytes"`
}

// journal is part-I.json: what one part has made durable. It is replaced whole, after the data
// that it speaks of has been synced.
type journal struct {
	Version int `json:"format_version"`
	// Inputs is a digest of the versions of the files from which the jobs were done.
	Inputs string `json:"inputs"`
	// Done has a bit for each of the part's jobs.
	Done []byte `json:"done"`
	// Terms holds, for each tensor of each of the part's files, the CRC terms of the jobs done.
	Terms map[int][]uint32 `json:"terms"`
	// Unaudited lists the source storages that were read from and whose CRCs are not yet confirmed.
	Unaudited []int `json:"unaudited,omitempty"`
	// Sums holds pairs: the number of a stretch of the source that was read whole, and its CRC terms.
	Sums []uint32 `json:"sums,omitempty"`
	// Checksums holds the CRC-32 of each of the part's files, once all are whole.
	Checksums map[int]uint32 `json:"checksums"`
}

func (j *journal) done(job int) bool { return job/8 < len(j.Done) && j.Done[job/8]&(1<<(job%8)) != 0 }
func (j *journal) markDone(job int)  { j.Done[job/8] |= 1 << (job % 8) }
func (j *journal) finished() bool    { return j != nil && j.Checksums != nil }

// load reads one of the staging's records, or returns nil if there is none.
func load[T identity | journal](path string) (*T, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var head struct {
		Version int `json:"format_version"`
	}
	record := new(T)
	if err := errors.Join(json.Unmarshal(data, &head), json.Unmarshal(data, record)); err != nil || head.Version < 1 || head.Version > journalVersion {
		return nil, errkind.Errorf(ErrUnfinished, "%s is damaged or from a newer release; %s", path, startAgain)
	}
	return record, nil
}

// loadJournal is load, but takes a damaged journal for none: its part is then written again.
func loadJournal(path string) (*journal, error) {
	j, err := load[journal](path)
	if errors.Is(err, ErrUnfinished) {
		return nil, nil
	}
	return j, err
}

func save(d disk, path string, record any) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return replaceFile(d, path+".new", path, data)
}

// replaceFile gives path new contents all at once, and durably.
func replaceFile(d disk, temporary, path string, data []byte) error {
	return inOrder(
		func() error { return d.create(temporary, int64(len(data))) },
		func() error { return d.writeAt(temporary, data, 0) },
		func() error { return d.sync(temporary) },
		func() error { return d.rename(temporary, path) },
		func() error { return d.sync(filepath.Dir(path)) },
	)
}

// inOrder runs steps until one fails.
func inOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
