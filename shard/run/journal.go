package run

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/shard"
)

// journalVersion covers run.json and part-I.json. Bump it when the cutting of a plan into jobs changes.
// Versions 1 and 2 have other jobs, and 1 has no Sample, Inputs or Sums.
const journalVersion = 3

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
	// Gathered says that they are the jobs for slow storage.
	Gathered bool `json:"gathered,omitempty"`
	// WaveBytes, for a store.PartSink, bounds the files that a job writes to, by the size of a part of each.
	WaveBytes int64 `json:"wave_bytes,omitempty"`
	// BareMarker says that such a sink was not told to hold the marker, so that the output cannot be verified.
	BareMarker bool `json:"bare_marker,omitempty"`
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
	// Uploaded holds, for each file of a store.PartSink, the CRC-32 of each of its parts that is stored.
	Uploaded map[int]map[int]uint32 `json:"uploaded,omitempty"`
	// Checksums holds the CRC-32 of each of the part's files, once all are whole.
	Checksums map[int]uint32 `json:"checksums"`
}

func (j *journal) done(job int) bool { return job/8 < len(j.Done) && j.Done[job/8]&(1<<(job%8)) != 0 }
func (j *journal) markDone(job int)  { j.Done[job/8] |= 1 << (job % 8) }
func (j *journal) finished() bool    { return j != nil && j.Checksums != nil }

// unfinished lists the parts whose files are not whole.
func unfinished(journals []*journal) (parts []int) {
	for part, j := range journals {
		if !j.finished() {
			parts = append(parts, part)
		}
	}
	return parts
}

func journalName(part int) string { return fmt.Sprintf("part-%d.json", part) }

// versioned is a record that knows its format_version.
type versioned interface{ version() int }

func (i identity) version() int { return i.Version }
func (j journal) version() int  { return j.Version }

// load reads one of the staging's records, of any version up to newest, or returns nil if there is none.
func load[T versioned](sink store.Sink, name string, newest int) (*T, error) {
	const maxRecord = 1 << 30
	path := store.Join(sink.Staging(), name)
	data, err := store.ReadFile(path, maxRecord)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var record T
	if err := json.Unmarshal(data, &record); err != nil || record.version() < 1 || record.version() > newest {
		return nil, errkind.Errorf(ErrUnfinished, "%s is damaged or from a newer release; %s", path, startAgain)
	}
	return &record, nil
}

// loadJournal returns a part's journal. A damaged one counts as none, so that its part is written again.
func (r *runner) loadJournal(part int) (*journal, error) {
	j, err := load[journal](r.sink, journalName(part), journalVersion)
	if errors.Is(err, ErrUnfinished) {
		return nil, nil
	}
	return j, err
}

func (r *runner) loadJournals(parts int) (journals []*journal, err error) {
	for part := 0; part < parts && err == nil; part++ {
		journals = append(journals, nil)
		journals[part], err = r.loadJournal(part)
	}
	return journals, err
}

func (r *runner) saveRecord(name string, record any) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return r.sink.Save(name, data)
}

// digest identifies a plan by its settings and by the name, type, shape and place of all that it writes.
func digest(plan *shard.Plan, settings string) string {
	hash := sha256.New()
	record := []byte(settings)
	for _, file := range plan.Files {
		record = fmt.Appendf(record, "\x00%s\x00%d", file.Path, file.Image.Size)
		for i, t := range file.Tensors {
			record = append(append(append(record, 0), t.Name...), 0, byte(t.DType))
			record = binary.AppendVarint(record, file.Image.Offsets[i])
			for _, size := range t.Shape {
				record = binary.AppendVarint(record, int64(size))
			}
		}
		hash.Write(record)
		record = record[:0]
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}
